"""Thunder as a backend of torch.compile."""
