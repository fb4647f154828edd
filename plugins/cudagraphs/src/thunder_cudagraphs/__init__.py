"""Replay of finished traces as CUDA graphs for Thunder."""
