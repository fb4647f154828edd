"""The core of Thunder, a source-to-source compiler for PyTorch."""
