"""What a kernel needs while it runs: its launcher, and memory for its outputs."""
