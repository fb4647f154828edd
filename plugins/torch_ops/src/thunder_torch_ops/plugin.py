"""Contributes the `torch` language."""

from thunder_core import Language, hookimpl
from thunder_torch_ops import opaque
from thunder_torch_ops.definition import language


@hookimpl
def thunder_languages() -> list[Language]:
    language.missing = opaque.for_proxies
    return [language]
