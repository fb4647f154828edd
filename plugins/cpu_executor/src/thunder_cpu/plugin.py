"""What this package contributes to Thunder."""
