"""Runs a function's rewritten code on examples, and builds a program from what it did."""
