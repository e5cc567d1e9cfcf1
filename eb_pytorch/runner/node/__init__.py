"""All of the runner that needs a local process or path."""
