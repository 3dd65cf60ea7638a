"""The built-in file formats, one a module."""
