"""The pointwise operations on vectors, with eager's results."""
