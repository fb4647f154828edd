"""From loop nests to kernels: their loops, their blocks and the launches that they share."""
