"""Worker back ends: threads, processes or an Executor."""
