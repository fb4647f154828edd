"""The options of `jit`, and what is known about the compilation in progress."""

from __future__ import annotations

import contextlib
import enum
import sys
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import attrs

from thunder_core.config import Config, load_config, suggestion
from thunder_core.errors import ConfigError
from thunder_core.executors.base import Executor
from thunder_core.executors.ranking import get_always_executors, get_default_executors, resolve_executors
from thunder_core.plugins import registry

__all__ = [
    "CACHE_OPTIONS", "FALLBACK_OPTIONS", "INTERPRETATION_OPTIONS", "SHARP_EDGES_OPTIONS", "compiling",
]  # fmt: skip


class CACHE_OPTIONS(enum.StrEnum):
    AUTO = "auto"
    CONSTANT_VALUES = "constant values"
    SYMBOLIC_VALUES = "symbolic values"
    SAME_INPUT = "same input"
    NO_CACHING = "no caching"


class SHARP_EDGES_OPTIONS(enum.StrEnum):
    ALLOW = "allow"
    WARN = "warn"
    ERROR = "error"


class INTERPRETATION_OPTIONS(enum.StrEnum):
    TRANSLATE_PYTHON = "translate python"
    TRANSLATE_FUNCTIONS = "translate functions"
    PYTHON_INTERPRETER = "python interpreter"


class FALLBACK_OPTIONS(enum.StrEnum):
    EAGER = "eager"
    WARN = "warn"
    ERROR = "error"


class FUSION_OPTIONS(enum.StrEnum):
    DATAFLOW = "dataflow"
    CONSECUTIVE = "consecutive"


@attrs.frozen
class Option:
    """A compile option that a plugin reads. With a `type`, its values are checked against that."""

    name: str
    description: str = ""
    type: Any = None


_CHOICES: dict[str, type[enum.StrEnum]] = {
    "cache": CACHE_OPTIONS,
    "sharp_edges": SHARP_EDGES_OPTIONS,
    "interpretation": INTERPRETATION_OPTIONS,
    "fallback": FALLBACK_OPTIONS,
    "fusion_type": FUSION_OPTIONS,
}
_FLAGS = ("disable_torch_autograd", "record_history", "use_cudagraphs", "disable_inplace_copy_check", "inplace")
_TRANSFORMS = ("early_transforms", "additional_transforms", "transforms", "post_optimization_transforms")
_OWN = {name: Option(name, type=str) for name in (*_CHOICES, "langctx")}
_OWN |= {name: Option(name, type=bool) for name in (*_FLAGS, "lossy_casts")}
_OWN |= {name: Option(name, type=list) for name in (*_TRANSFORMS, "executors")}

_CHECKED_APART = (*_CHOICES, "langctx", "executors")  # in Python they also take objects
_OF_TORCH_COMPILE = {
    "fullgraph": 'For fullgraph=True, pass fallback="error".',
    "dynamic": 'For dynamic=True, pass cache="symbolic values", and for dynamic=False, cache="constant values".',
    "mode": 'For mode="reduce-overhead", pass use_cudagraphs=True, and for mode="max-autotune", autotune=True.',
    "backend": "To choose what runs the program, pass executors=.",
    "options": "Pass each option as a keyword of its own.",
    "disable": "To turn compilation off, set THUNDER_JIT=0.",
}

Choice = TypeVar("Choice", bound=enum.StrEnum)


@attrs.define(eq=False)
class CompileData:
    """The settings of one jitted function. `arguments` are the options as the caller gave them."""

    fn: Any
    arguments: dict[str, Any] = attrs.Factory(dict)
    config: Config = attrs.Factory(load_config)
    compile_options: dict[str, Any] = attrs.field(init=False)
    option_readers: dict[str, dict[str, str]] = attrs.field(init=False, factory=dict)

    def __attrs_post_init__(self) -> None:
        if "executors_list" in self.arguments:
            warnings.warn("executors_list= is an older name for executors=", FutureWarning, stacklevel=5)
            self.arguments = dict(self.arguments)
            self.arguments["executors"] = self.arguments.pop("executors_list")
        given = {name: value for name, value in self.arguments.items() if value is not None}
        self.compile_options = {name: setting.value for name, setting in self.config.options.items()} | given
        self._validate()

    def _validate(self) -> None:
        declared = declared_options()
        for name in self.compile_options.keys() - declared.keys():
            origin = "jit" if name in self.arguments else self.config.options[name].origin
            advice = f" {_OF_TORCH_COMPILE[name]}" if name in _OF_TORCH_COMPILE else suggestion(name, declared)
            warnings.warn(f"No installed plugin reads the option {name!r} given to {origin}.{advice}", stacklevel=6)
        for name, setting in self.config.options.items():
            if name in declared and (kind := _missed_type(declared[name], setting.value)):
                raise ConfigError(f"{setting.origin}: 'options.{name}' must be a {kind}, not {setting.value!r}")
        for name, value in self.arguments.items():
            value = bool(value) if name in declared and declared[name].type is bool and _is_bit(value) else value
            is_checked = name in declared and value is not None and name not in _CHECKED_APART
            if is_checked and (kind := _missed_type(declared[name], value)):
                raise TypeError(f"The option {name} must be a {kind}, not {value!r}")
        for name, choices in _CHOICES.items():
            self._choice(name, choices)
        if "executors" in self.compile_options:
            self.compile_options["executors"] = resolve_executors(self.compile_options["executors"])
        if "langctx" in self.compile_options:
            registry().language(self.langctx)

    def _choice(self, name: str, choices: type[Choice]) -> Choice:
        value = self.compile_options.get(name, next(iter(choices)))
        try:
            return choices(str(value).lower())
        except ValueError:
            valid = ", ".join(repr(choice.value) for choice in choices)
            if name in self.arguments:
                raise ValueError(f"{name} must be one of {valid}, not {value!r}") from None
            origin = self.config.options[name].origin
            raise ConfigError(f"{origin}: 'options.{name}' must be one of {valid}, not {value!r}") from None

    @property
    def cache_option(self) -> CACHE_OPTIONS:
        return self._choice("cache", CACHE_OPTIONS)

    @property
    def sharp_edges(self) -> SHARP_EDGES_OPTIONS:
        return self._choice("sharp_edges", SHARP_EDGES_OPTIONS)

    @property
    def interpretation(self) -> INTERPRETATION_OPTIONS:
        return self._choice("interpretation", INTERPRETATION_OPTIONS)

    @property
    def fallback(self) -> FALLBACK_OPTIONS:
        return self._choice("fallback", FALLBACK_OPTIONS)

    @property
    def fusion_type(self) -> FUSION_OPTIONS:
        return self._choice("fusion_type", FUSION_OPTIONS)

    @property
    def langctx(self) -> str:
        language = self.compile_options.get("langctx", "torch")
        return str(getattr(language, "name", language)).lower()

    @property
    def executors_list(self) -> tuple[Executor, ...]:
        """The executors in the order in which they claim, as of now."""
        chosen = self.compile_options.get("executors")
        chosen = get_default_executors(self.config) if chosen is None else chosen
        return tuple(dict.fromkeys([*chosen, *get_always_executors()]))

    @property
    def may_skip_compiling(self) -> bool:
        """Whether running as Python is the same to the caller, but for speed."""
        changes_results = any(
            value and (name.endswith("transforms") or name in ("langctx", "disable_torch_autograd", "executors"))
            for name, value in self.compile_options.items()
        )
        is_usual = self.fallback is not FALLBACK_OPTIONS.ERROR and self.cache_option is CACHE_OPTIONS.AUTO
        return is_usual and not changes_results

    def is_disabled(self, executor: Executor) -> bool:
        """Whether the environment or a file turns it off."""
        setting = self.config.enabled.get(executor.name.lower())
        return setting is not None and not setting.value

    def is_own_option(self, name: str) -> bool:
        """Whether the core reads this option, rather than a plugin."""
        return name in _OWN

    def flag(self, name: str) -> bool:
        return bool(self.compile_options.get(name))


def _is_bit(value: Any) -> bool:
    return type(value) is int and value in (0, 1)


def _missed_type(option: Option, value: Any) -> str | None:
    """The name of the option's type, if the value is not of it."""
    kinds = option.type if isinstance(option.type, tuple) else (option.type,)
    if option.type is None:
        return None
    accepted = (*kinds, *[tuple] * (list in kinds), *[int] * (float in kinds))
    is_flag_for_number = type(value) is bool and option.type in (int, float)
    if isinstance(value, accepted) and not is_flag_for_number:
        return None
    return " or ".join(getattr(kind, "__name__", str(kind)) for kind in kinds)


def declared_options() -> dict[str, Option]:
    found = registry().contributions("thunder_options", key=lambda option: getattr(option, "name", option))
    return {name: Option(name) if isinstance(item, str) else item for name, (_, item) in found.items()} | _OWN


_compiling: ContextVar[CompileData | None] = ContextVar("thunder_compile_data", default=None)


def get_compile_data() -> CompileData | None:
    """The settings of the function that is being compiled."""
    return _compiling.get()


@contextlib.contextmanager
def compiling(data: CompileData) -> Iterator[None]:
    token = _compiling.set(data)
    try:
        yield
    finally:
        _compiling.reset(token)


def get_compile_option(name: str, description: str = "") -> Any:
    """An option of the function that is being compiled, or `None`. `last_compile_options` shows who asked."""
    data = _compiling.get()
    if data is None:
        return None
    reader = sys._getframe(1).f_globals.get("__name__", "?")
    data.option_readers.setdefault(name, {})[reader] = description
    return data.compile_options.get(name)
