"""The built-in transforms, and how a list of transforms is run."""
