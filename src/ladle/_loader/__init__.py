"""Joins a dataset and an order: fetching, prefetching, epochs and state."""
