"""Distributed training as transforms of traces, on `torch.distributed`."""
