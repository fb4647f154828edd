"""What one tracing knows: where the program is, what it has read, and what it has changed.

Each part takes the few others that it uses. `tracing.TracingState` holds them all, for the rooms above this one.
"""
