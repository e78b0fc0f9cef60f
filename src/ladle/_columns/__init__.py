"""Columns: from row numbers to the values of one field."""
