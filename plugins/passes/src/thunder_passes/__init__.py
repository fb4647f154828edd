"""Thunder's trace optimizations."""
