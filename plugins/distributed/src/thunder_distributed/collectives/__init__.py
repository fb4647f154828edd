"""The collectives: as primitives, on real tensors, and as the frontend traces them."""
