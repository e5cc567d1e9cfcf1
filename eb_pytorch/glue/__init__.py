"""Where the plugin meets EasyBuild. No package in a lower layer imports it."""
