"""Where the plugin meets EasyBuild. Nothing below this package imports EasyBuild."""
