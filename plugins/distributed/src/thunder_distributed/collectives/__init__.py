"""The collectives, as primitives and on real tensors."""
