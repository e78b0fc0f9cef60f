"""Rows that are decoded as they are read. Each medium has a Codec, and shares the rest."""
