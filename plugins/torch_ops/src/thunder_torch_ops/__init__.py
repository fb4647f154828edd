"""PyTorch's functions and methods as Thunder symbols."""
