"""Records a program's calls of PyTorch as a trace, while running them on examples."""
