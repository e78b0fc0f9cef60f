"""The operations that built-in transforms fuse into the copy of a row."""
