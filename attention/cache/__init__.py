"""Stored keys and values, in the rows of a cache or in pages."""
