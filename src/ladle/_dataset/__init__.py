"""The Dataset and its views."""
