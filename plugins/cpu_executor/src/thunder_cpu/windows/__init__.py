"""Convolutions, pools and upsampling as graphs of values. They have no decomposition into primitives."""
