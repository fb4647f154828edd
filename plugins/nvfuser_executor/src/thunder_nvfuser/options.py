"""The compile options that the executor reads."""

from __future__ import annotations

from typing import Any

from thunder_core import Option, get_compile_option

OPTIONS = [
    Option("nv_enable_linear", "whether nvFuser takes linear layers", bool),
    Option("nv_enable_matmul", "whether nvFuser takes matrix products", bool),
    Option("nv_enable_sdpa", "whether nvFuser takes attention that no higher executor has taken", bool),
    Option("nv_enable_scatter", "whether nvFuser takes scatters", bool),
    Option("nv_enable_shape_only_fusion", "whether nvFuser takes regions that only move elements", bool),
    Option("nv_enable_options", "names for nvFuser, as in NVFUSER_ENABLE", list),
    Option("nv_disable_options", "names for nvFuser, as in NVFUSER_DISABLE", list),
]


def option(name: str) -> Any:
    """The value of one of these options, for the program that is being compiled."""
    return get_compile_option(name)


def execution_options() -> dict[str, list[str]]:
    """Keywords for `FusionDefinition.execute`."""
    keywords = {}
    for name in ("nv_enable_options", "nv_disable_options"):
        given = option(name) or ()
        if not all(isinstance(item, str) for item in given):
            raise TypeError(f"{name} takes a list of names, not {given!r}")
        keywords[name.removeprefix("nv")] = list(given)
    return keywords
