"""Saves a lowered program as bytes, and finds it again in another process."""
