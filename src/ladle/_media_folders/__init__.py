"""Opens files that are one row each, such as images, with one folder per class."""
