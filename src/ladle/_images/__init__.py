"""Folders of image files, a class a folder."""
