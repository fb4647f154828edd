"""What happens beneath PyTorch's functions, where each call is an ATen operator on memory.

Tracing works at this level to leave the caller's tensors and generators alone. So does a call that has to start again
after it has written or drawn something.
"""
