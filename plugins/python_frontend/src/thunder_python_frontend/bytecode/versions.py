"""The versions of CPython whose bytecode the rewriter knows."""

SUPPORTED_VERSIONS = ((3, 11), (3, 12), (3, 13), (3, 14))
