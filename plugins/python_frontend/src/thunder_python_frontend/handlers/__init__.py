"""Handlers: what the tracer does in place of a function that it does not trace into, such as one written in C.

A handler takes the `TracingState` and then the call's arguments. `table` finds the handler of a function.
"""

from collections.abc import Callable
from typing import Any

Handler = Callable[..., Any]

Handlers = dict[Any, Handler]
"""Handlers, by the function that each stands for."""
