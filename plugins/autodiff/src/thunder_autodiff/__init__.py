"""Compiled backward passes for Thunder."""
