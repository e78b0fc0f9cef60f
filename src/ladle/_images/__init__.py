"""Image files, with one folder per class."""
