"""Which rows each step of each rank gets: pure functions of the seed and the epoch."""
