"""Runs a function that cannot be traced as ordinary Python, and jits what it calls."""
