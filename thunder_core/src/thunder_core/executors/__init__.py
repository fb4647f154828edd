"""The base classes of executors, and their ranking."""
