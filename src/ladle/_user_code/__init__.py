"""Runs the user's own code safely: in child processes, and with its random generators seeded."""
