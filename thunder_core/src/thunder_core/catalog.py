"""What a distribution of Thunder knows about packages that may be missing. The core only puts it into messages."""

from __future__ import annotations

from collections.abc import Mapping

import attrs


@attrs.frozen
class Catalog:
    """Names packages and options for error messages, so that the core need know none."""

    name: str
    required: Mapping[str, str] = attrs.Factory(dict)  # a plugin without which nothing compiles, and its package
    executors: frozenset[str] = frozenset()  # those that a setting may disable although they are not installed
    fusers: Mapping[str, str] = attrs.Factory(dict)  # a type of device, and the package that fuses for it
    foreign_options: Mapping[str, str] = attrs.Factory(dict)  # another compiler's option, and what to pass instead
