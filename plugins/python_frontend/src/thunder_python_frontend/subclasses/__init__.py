"""Traces tensor subclasses that have `__tensor_flatten__`, as the operators on the plain tensors inside them."""
