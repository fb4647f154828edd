"""Finds the regions that a fusion executor compiles."""
