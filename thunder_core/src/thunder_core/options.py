"""The options of `jit`, and what is known about the compilation in progress."""

from __future__ import annotations

import contextlib
import copy
import enum
import itertools
import re
import sys
import traceback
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
    "CACHE_OPTIONS", "FALLBACK_OPTIONS", "compiling",
]  # fmt: skip


class CACHE_OPTIONS(enum.StrEnum):
    """The choices of `cache`."""

    AUTO = "auto"
    CONSTANT_VALUES = "constant values"
    SYMBOLIC_VALUES = "symbolic values"
    SAME_INPUT = "same input"
    NO_CACHING = "no caching"


class FALLBACK_OPTIONS(enum.StrEnum):
    """The choices of `fallback`."""

    EAGER = "eager"
    WARN = "warn"
    ERROR = "error"


class FUSION_OPTIONS(enum.StrEnum):
    """The choices of `fusion_type`."""

    DATAFLOW = "dataflow"
    CONSECUTIVE = "consecutive"


@attrs.frozen
class Option:
    """A compile option that a plugin reads.

    Its values are checked against `type`. For a string enum they are its members, of which the first is the default.
    With `changes_results`, a function that is given the option is compiled even where that does not pay.
    """

    name: str
    description: str = ""
    type: Any = None
    changes_results: bool = False

    @property
    def has_choices(self) -> bool:
        return isinstance(self.type, type) and issubclass(self.type, enum.StrEnum)


_OWN = {
    option.name: option
    for option in (
        Option("cache", "which calls an entry serves", CACHE_OPTIONS),
        Option("fallback", "what to do about code that must run as Python", FALLBACK_OPTIONS),
        Option("fusion_type", "which lines may share a region", FUSION_OPTIONS),
        Option("langctx", "whose methods a proxy has", str, changes_results=True),
        Option("executors", "who may claim lines, in order", list, changes_results=True),
        Option("transforms", "each runs at the stage that it names", list, changes_results=True),
        Option("early_transforms", "they run first", list, changes_results=True),
        Option("additional_transforms", "they run on the pure computation", list, changes_results=True),
        Option("post_optimization_transforms", "they run last", list, changes_results=True),
    )
}
_TAKING_OBJECTS = ("langctx", "executors")  # in Python, where a file has only names

_OUR_MODULE = re.compile(r"thunder(_core)?(\.|$)")

Choice = TypeVar("Choice", bound=enum.StrEnum)


@attrs.define(eq=False)
class CompileData:
    """The settings of one jitted function. `arguments` are the options as the caller gave them."""

    fn: Any
    arguments: dict[str, Any] = attrs.Factory(dict)
    config: Config = attrs.Factory(load_config)
    compile_options: dict[str, Any] = attrs.field(init=False)
    option_readers: dict[str, dict[str, str]] = attrs.field(init=False, factory=dict)
    failed_executors: set[str] = attrs.field(init=False, factory=set)  # each has been warned about

    def __attrs_post_init__(self) -> None:
        given = {name: value for name, value in self.arguments.items() if value is not None}
        self.compile_options = {name: setting.value for name, setting in self.config.options.items()} | given
        self._validate()

    def without_function(self) -> CompileData:
        """The same settings, for what may outlive the function."""
        settings = copy.copy(self)
        settings.fn = None
        return settings

    def _validate(self) -> None:
        declared = declared_options()
        for name in self.compile_options.keys() - declared.keys():
            origin = "jit" if name in self.arguments else self.config.options[name].origin
            known = (catalog.foreign_options.get(name) for catalog in registry().all("thunder_catalogs"))
            advice = next((f" {text}" for text in known if text), None) or suggestion(name, declared)
            message = f"No installed plugin reads the option {name!r} given to {origin}.{advice}"
            warnings.warn(message, stacklevel=_level_of_caller())
        for name, setting in self.config.options.items():
            if name in declared and (kind := _missed_type(declared[name], setting.value)):
                raise ConfigError(f"{setting.origin}: 'options.{name}' must be a {kind}, not {setting.value!r}")
        for option in declared.values():
            if option.has_choices:
                self.choice(option.name, option.type)
            elif option.name not in _TAKING_OBJECTS and (value := self.arguments.get(option.name)) is not None:
                value = bool(value) if option.type is bool and _is_bit(value) else value
                if kind := _missed_type(option, value):
                    raise TypeError(f"The option {option.name} must be a {kind}, not {value!r}")
        if "executors" in self.compile_options:
            self.compile_options["executors"] = resolve_executors(self.compile_options["executors"])
        if "langctx" in self.compile_options:
            registry().language(self.langctx)

    def choice(self, name: str, choices: type[Choice]) -> Choice:
        """The value of an option that has choices."""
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
        return self.choice("cache", CACHE_OPTIONS)

    @property
    def fallback(self) -> FALLBACK_OPTIONS:
        return self.choice("fallback", FALLBACK_OPTIONS)

    @property
    def fusion_type(self) -> FUSION_OPTIONS:
        return self.choice("fusion_type", FUSION_OPTIONS)

    @property
    def langctx(self) -> str:
        language = self.compile_options.get("langctx") or registry().language(None)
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
        options = declared_options().values()
        changes_results = any(option.changes_results and self.flag(option.name) for option in options)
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


_ALSO_ACCEPTED = {list: tuple, float: int}


def _level_of_caller() -> int:
    """The `stacklevel` at which a warning points at the code that called Thunder."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return 1 + sum(1 for _ in itertools.takewhile(_OUR_MODULE.match, modules))


def _is_bit(value: Any) -> bool:
    return type(value) is int and value in (0, 1)


def _missed_type(option: Option, value: Any) -> str | None:
    """The name of the option's type, if the value is not of it."""
    if option.type is None:
        return None
    kinds = option.type if isinstance(option.type, tuple) else (str if option.has_choices else option.type,)
    accepted = (*kinds, *(_ALSO_ACCEPTED[kind] for kind in kinds if kind in _ALSO_ACCEPTED))
    is_flag_for_number = type(value) is bool and option.type in (int, float)
    if isinstance(value, accepted) and not is_flag_for_number:
        return None
    return " or ".join(getattr(kind, "__name__", str(kind)) for kind in kinds)


def declared_options() -> dict[str, Option]:
    """The options of the core and of the installed plugins, by name."""
    found = registry().contributions("thunder_options")
    return {name: Option(name) if isinstance(item, str) else item for name, (_, item) in found.items()} | _OWN


_compiling: ContextVar[CompileData | None] = ContextVar("thunder_compile_data", default=None)


def get_compile_data() -> CompileData | None:
    """The settings of the function that is being compiled."""
    return _compiling.get()


@contextlib.contextmanager
def compiling(data: CompileData) -> Iterator[None]:
    """Have `get_compile_option` and `get_compile_data` answer from these settings."""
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
    data.option_readers.setdefault(name, {})[reader] = description or _description_of(name)
    return data.compile_options.get(name)


def _description_of(name: str) -> str:
    declared = registry().contributions("thunder_options").get(name)
    return "" if declared is None else getattr(declared[1], "description", "")
