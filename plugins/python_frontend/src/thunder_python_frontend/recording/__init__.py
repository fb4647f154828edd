"""Records a program's calls of PyTorch as a trace, and keeps the journal of a call that has to start again."""
