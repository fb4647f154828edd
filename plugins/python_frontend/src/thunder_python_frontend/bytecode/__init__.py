"""Rewrites a function's bytecode so that it calls hooks. Nothing here needs PyTorch."""
