"""Files in object stores, read by range through the cache. fsspec is imported on first use."""
