"""Speed and memory, measured side by side. Run with `make bench`."""
