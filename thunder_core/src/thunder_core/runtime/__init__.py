"""What runs when a jitted function is called: its cache, and the executables in it."""
