"""Reads byte ranges: from mapped files, or through a cache if they cannot be read in place."""
