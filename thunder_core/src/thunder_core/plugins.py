"""The hooks that plugins implement, and their discovery by entry point."""

from __future__ import annotations

import functools
import importlib.metadata
import pkgutil
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pluggy

from thunder_core.errors import PluginWarning
from thunder_core.locks import ForkSafeLock

if TYPE_CHECKING:
    from thunder_core.catalog import Catalog
    from thunder_core.executors.base import Executor
    from thunder_core.ir.languages import Language
    from thunder_core.ir.rules import Rule
    from thunder_core.ir.symbol import Symbol
    from thunder_core.options import Option
    from thunder_core.pipeline.frontends import Frontend
    from thunder_core.pipeline.transforms import Transform

__all__ = [
    "registry",
]  # fmt: skip

HOOK_VERSION = 1
hookimpl = pluggy.HookimplMarker("thunder")
"""Marks a plugin's function as the implementation of the hook of its name."""

_hookspec = pluggy.HookspecMarker("thunder")


class HookSpecs:
    """Each hook returns a list. It is called once, when its contributions are first needed."""

    @_hookspec
    def thunder_languages(self) -> list[Language]:  # type: ignore[empty-body]
        """Op sets."""

    @_hookspec
    def thunder_grad_rules(self) -> list[Rule]:  # type: ignore[empty-body]
        """Rules for differentiating symbols, and for any other transform of functions that has a kind of `Rule`."""

    @_hookspec
    def thunder_transforms(self) -> list[Transform]:  # type: ignore[empty-body]
        """Transforms that run on every program."""

    @_hookspec
    def thunder_frontends(self) -> list[Frontend]:  # type: ignore[empty-body]
        """Ways to get traces from a callable."""

    @_hookspec
    def thunder_executors(self) -> list[Executor]:  # type: ignore[empty-body]
        """Executors, whether or not they can run on this machine."""

    @_hookspec
    def thunder_options(self) -> list[Option | str]:  # type: ignore[empty-body]
        """The compile options that the plugin reads."""

    @_hookspec
    def thunder_evaluators(self) -> list[Callable[..., Any]]:  # type: ignore[empty-body]
        """What runs a symbol that is called outside any trace. It takes the symbol, `args` and `kwargs`."""

    @_hookspec
    def thunder_catalogs(self) -> list[Catalog]:  # type: ignore[empty-body]
        """The names of packages that may be missing, for error messages."""


def _key_of(item: Any) -> Any:
    """What two contributions to one hook must differ in."""
    return getattr(item, "key", None) or getattr(item, "name", item)


class Registry:
    """What the installed plugins contribute. A plugin that fails is reported once and skipped."""

    def __init__(self) -> None:
        self.manager = pluggy.PluginManager("thunder")
        self.manager.add_hookspecs(HookSpecs)
        self.distributions: dict[str, str] = {}
        self.failures: dict[str, str] = {}
        self._contributions: dict[str, dict[Any, tuple[str, Any]]] = {}

    def discover(self) -> None:
        # pluggy's own loader would stop at the first plugin that raises.
        entry_points = importlib.metadata.entry_points(group="thunder")
        for entry_point in sorted(entry_points, key=lambda e: (not e.value.startswith("thunder_"), e.name, e.value)):
            try:
                self.register(entry_point.load(), entry_point.name)
                if entry_point.dist:
                    self.distributions[entry_point.name] = entry_point.dist.name
            except Exception as error:
                self._report(entry_point.name, f"{type(error).__name__}: {error}")

    def register(self, plugin: Any, name: str) -> None:
        version = getattr(plugin, "THUNDER_HOOK_VERSION", HOOK_VERSION)
        if version != HOOK_VERSION:
            raise ValueError(f"it is built for hook version {version}, and this Thunder has {HOOK_VERSION}")
        if self.manager.has_plugin(name):
            raise ValueError("another plugin has this name")
        try:
            self.manager.register(plugin, name)
            self.manager.check_pending()
            self._refuse_wrappers(plugin)
        except Exception:
            self.manager.unregister(name=name)
            raise
        self._contributions.clear()

    def _refuse_wrappers(self, plugin: Any) -> None:
        for hook in self.manager.get_hookcallers(plugin) or ():
            if any(each.plugin is plugin and (each.wrapper or each.hookwrapper) for each in hook.get_hookimpls()):
                raise ValueError(f"its {hook.name} is a wrapper, but each plugin's hook is called on its own")

    def _report(self, plugin: str, problem: str) -> None:
        if self.failures.get(plugin) != problem:
            self.failures[plugin] = problem
            warnings.warn(f"The Thunder plugin {plugin!r} is skipped: {problem}", PluginWarning, stacklevel=2)

    def contributions(self, hook: str) -> dict[Any, Any]:
        """A hook's results by key, each with the name of its plugin."""
        if hook not in self._contributions:
            with _lock.held:
                self._contributions[hook] = self._collect(hook)
        return self._contributions[hook]

    def _collect(self, hook: str) -> dict[Any, tuple[str, Any]]:
        found: dict[Any, tuple[str, Any]] = {}
        implementations = getattr(self.manager.hook, hook).get_hookimpls()
        for implementation in sorted(implementations, key=lambda each: each.trylast - each.tryfirst):
            plugin = implementation.plugin_name
            try:
                items = {_key_of(item): item for item in implementation.function()}
            except Exception as error:
                self._report(plugin, f"{hook} raised {type(error).__name__}: {error}")
                continue
            for name, item in items.items():
                if name not in found or hook == "thunder_options":
                    found[name] = plugin, item
                elif hook == "thunder_grad_rules":
                    raise RuntimeError(f"The plugins {found[name][0]!r} and {plugin!r} both have a rule for {name[1]}")
                else:
                    self._report(plugin, f"its {name!r} in {hook} has a name that the plugin {found[name][0]!r} uses")
        return found

    def all(self, hook: str) -> list[Any]:
        return [item for _, item in self.contributions(hook).values()]

    def has_contributed(self, item: Any) -> bool:
        """Whether an executor or a transform comes from a plugin."""
        return any(item is each for hook in ("thunder_executors", "thunder_transforms") for each in self.all(hook))

    def packages(self) -> frozenset[str]:
        """The top-level packages of the core, of the plugins, and of the libraries that share their prefix."""
        plugins = (getattr(plugin, "__name__", "") for plugin in self.manager.get_plugins())
        return frozenset({*_our_packages(), *(name.partition(".")[0] for name in plugins)}) - {""}

    def is_packaged(self, function: Any) -> bool:
        """Whether a function is defined in one of the `packages`, or in PyTorch."""
        package = str(getattr(getattr(function, "func", function), "__module__", None) or "torch").partition(".")[0]
        return package == "torch" or package in self.packages()

    def describe(self, executor: Executor) -> str:
        """An executor's name, with that of the plugin that has contributed it."""
        plugin, found = self.contributions("thunder_executors").get(executor.name, (None, None))
        origin = f" of the plugin {self.distributions.get(plugin, plugin)!r}" if found is executor else ""
        return f"the executor {executor.name!r}{origin}"

    def language(self, name: str | None) -> Language:
        """The language of this name, or for `None` the default one."""
        languages = self.contributions("thunder_languages")
        if name is None:
            name = next((key for key, (_, language) in languages.items() if language.is_default), None)
        if name not in languages:
            self.require_essentials()
            wanted = "default language" if name is None else f"language {name!r}"
            raise ValueError(f"There is no {wanted}. The installed ones are: {', '.join(languages)}")
        language: Language = languages[name][1]
        return language

    def rule(self, kind: type[Rule], id: Any) -> Callable[..., Any] | None:
        """The rule of this kind that a plugin has contributed for the symbol with this id."""
        found = self.contributions("thunder_grad_rules").get((kind, id))
        return None if found is None else found[1].rule

    def evaluate(self, symbol: Symbol, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a symbol on real tensors."""
        for evaluator in self.all("thunder_evaluators"):
            return evaluator(symbol, args, kwargs)
        self.require_essentials()
        raise RuntimeError(f"No installed plugin can run {symbol.name} outside a trace")

    def symbol_for(self, function: Any) -> Callable[..., Any]:
        """What records a call of an outside function, such as `torch.sin`."""
        languages = self.all("thunder_languages")
        found = next((language.functions[function] for language in languages if function in language.functions), None)
        found = found or next(filter(None, (language.missing(function) for language in languages)), None)
        if found is None:
            raise NotImplementedError(f"No installed language can trace {function!r}")
        return found

    def symbol(self, id: Any) -> Any:
        for language in self.all("thunder_languages"):
            if id in language.symbols:
                return language.symbols[id]
        raise LookupError(f"No installed language has a symbol with the id {id!r}")

    def require_essentials(self) -> None:
        """Raise if a plugin is missing that a catalog requires."""
        required = (pair for catalog in self.all("thunder_catalogs") for pair in catalog.required.items())
        for plugin, distribution in required:
            if not self.manager.has_plugin(plugin):
                cause = f"failed to load ({self.failures[plugin]})" if plugin in self.failures else "is not installed"
                raise ImportError(f"Thunder needs the package {distribution}, which {cause}")


@functools.cache
def _our_packages() -> list[str]:
    return [module.name for module in pkgutil.iter_modules() if module.name.startswith("thunder_")]


_lock = ForkSafeLock()


_registry: Registry | None = None


def registry() -> Registry:
    """The installed plugins. They are found on the first call."""
    global _registry
    if _registry is None:
        with _lock.held:
            if _registry is None:
                found = Registry()
                found.discover()
                _registry = found
    return _registry


def may_be_loading() -> bool:
    """Whether the caller is inside an import or a hook. Discovery could then find a plugin that is only half there."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return any(module in ("importlib._bootstrap", "_frozen_importlib", __name__) for module in modules)
