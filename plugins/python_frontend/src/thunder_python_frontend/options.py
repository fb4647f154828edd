"""The compile options that the Python frontend reads."""

import enum

from thunder_core import Option

__all__ = ["INTERPRETATION_OPTIONS", "SHARP_EDGES_OPTIONS"]


class SHARP_EDGES_OPTIONS(enum.StrEnum):
    """The choices of `sharp_edges`."""

    ALLOW = "allow"
    WARN = "warn"
    ERROR = "error"


class INTERPRETATION_OPTIONS(enum.StrEnum):
    """The choices of `interpretation`. All trace in the same way."""

    TRANSLATE_PYTHON = "translate python"
    TRANSLATE_FUNCTIONS = "translate functions"
    PYTHON_INTERPRETER = "python interpreter"


OPTIONS = [
    Option("sharp_edges", "what to do when the program reads a global or has a side effect", SHARP_EDGES_OPTIONS),
    Option("interpretation", "how much of Python the program uses", INTERPRETATION_OPTIONS),
    Option("record_history", "whether to keep the full log of tracing", bool),
    Option("inplace", "whether to compile a module itself, and keep its class", bool),
]
