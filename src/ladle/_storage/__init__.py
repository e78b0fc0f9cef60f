"""Bytes for byte ranges: mapped files, and a cache for what cannot be read in place."""
