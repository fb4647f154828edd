"""Which executors exist, and in what order a program offers them its lines."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

from thunder_core.config import Config, load_config, suggestion
from thunder_core.errors import PluginWarning
from thunder_core.executors.base import Executor, FusionExecutor
from thunder_core.executors.symbol_ids import resolve_implementations
from thunder_core.plugins import registry

__all__ = [
    "add_always_executor", "add_default_executor", "add_executor_lists", "deregister_executor", "get_all_executors",
    "get_always_executors", "get_default_executors", "get_executor", "installed_executors", "priority_of",
    "register_executor", "resolve_executors", "why_off",
]  # fmt: skip

_unfused = {"meta"}  # the kinds of device that need no warning, or have had theirs
_registered: dict[str, Executor] = {}
_removed: set[str] = set()
_made_default: list[Executor] = []
_made_always: list[Executor] = []


def register_executor(executor: Executor) -> Executor:
    """Make an executor known by name, for code that is not a plugin. `add_default_executor` also turns it on."""
    _registered[executor.name] = executor
    _removed.discard(executor.name)
    return executor


def deregister_executor(executor: Executor | str) -> None:
    """Remove an executor, whether it was registered by a call or by a plugin."""
    name = executor if isinstance(executor, str) else executor.name
    _registered.pop(name, None)
    _removed.add(name)
    for chosen in (_made_default, _made_always):
        chosen[:] = [other for other in chosen if other.name != name]


def add_default_executor(executor: Executor) -> list[Executor]:
    """Turn an executor on for every program that names no executors. It gives the new defaults."""
    resolve_implementations(executor)
    _made_default.append(register_executor(executor))
    return list(get_default_executors())


def add_always_executor(executor: Executor) -> list[Executor]:
    """Turn an executor on for every program. It gives all that are always on."""
    resolve_implementations(executor)
    _made_always.append(register_executor(executor))
    return list(get_always_executors())


def installed_executors() -> dict[str, Executor]:
    """Every executor by name, those that cannot run here included."""
    found = {executor.name: executor for executor in registry().all("thunder_executors")} | _registered
    return {name: executor for name, executor in found.items() if name not in _removed}


def priority_of(executor: Executor, config: Config) -> int:
    """An executor's priority, as the settings have it."""
    setting = config.priority.get(executor.name.lower())
    return int(setting.value) if setting else executor.priority


def _ranked(executors: Iterable[Executor], config: Config) -> tuple[Executor, ...]:
    return tuple(sorted(executors, key=lambda executor: (-priority_of(executor, config), executor.name)))


def get_all_executors() -> tuple[Executor, ...]:
    """The executors that can run here, the highest priority first."""
    return _ranked((ex for ex in installed_executors().values() if ex.unavailable() is None), load_config())


def get_executor(name: str) -> Executor | None:
    """The executor of this name, if it is installed and can run here."""
    executor = {key.lower(): value for key, value in installed_executors().items()}.get(name.lower())
    return executor if executor is not None and executor.unavailable() is None else None


def get_always_executors() -> tuple[Executor, ...]:
    """The executors that end every program's list."""
    return _ranked((ex for ex in installed_executors().values() if ex.always or ex in _made_always), Config())


def why_off(executor: Executor, config: Config) -> str | None:
    """Why a program that names no executors does not use this one."""
    if executor.always or executor in _made_always:
        return None
    setting = config.enabled.get(executor.name.lower())
    if setting is not None and not setting.value:
        return f"disabled by {setting.origin}"
    on_by_default = executor in _made_default or (executor.default and executor.name not in _registered)
    if setting is None and not on_by_default:
        return "off until it is enabled"
    return executor.unavailable()


def get_default_executors(config: Config | None = None) -> tuple[Executor, ...]:
    """The executors of a program that names none, without those that are always on."""
    config = config or load_config()
    installed = installed_executors()
    _warn_about_names(config, {name.lower(): executor for name, executor in installed.items()})
    always = get_always_executors()
    chosen = [ex for ex in installed.values() if ex not in always and why_off(ex, config) is None]
    return _ranked(filter(_is_sound, chosen), config)


def _is_sound(executor: Executor) -> bool:
    """Whether all of an executor's implementations are for operators that exist. If not, it warns.

    A mistake in an installed plugin must not stop every program.
    """
    try:
        resolve_implementations(executor)
    except ValueError as error:
        warnings.warn(f"{error} It is left out.", PluginWarning, stacklevel=2)
        return False
    return True


def _warn_about_names(config: Config, installed: dict[str, Executor]) -> None:
    optional = {name for catalog in registry().all("thunder_catalogs") for name in catalog.executors}
    for name, setting in (*config.enabled.items(), *config.priority.items()):
        disabling = setting.value is False
        if name not in installed and not (disabling and name in optional):
            message = f"{setting.origin} names the executor {name!r}, which is not installed."
            warnings.warn(message + suggestion(name, installed), PluginWarning, stacklevel=2)
        elif disabling and name in installed and installed[name].always:
            warnings.warn(f"{setting.origin} cannot disable the executor {name!r}", PluginWarning, stacklevel=2)


def warn_if_nothing_fuses(device_type: str) -> None:
    """Warn, once for each type of device, if no installed executor can fuse for it.

    An executor that a setting has turned off still counts.
    """
    fusers = [
        executor
        for executor in installed_executors().values()
        if isinstance(executor, FusionExecutor) and executor.device_type in (None, device_type)
    ]
    if device_type in _unfused or any(executor.unavailable() is None for executor in fusers):
        return
    _unfused.add(device_type)
    remedies = [f"{executor.name}: {executor.unavailable()}" for executor in fusers]
    packages = (catalog.fusers.get(device_type) for catalog in registry().all("thunder_catalogs"))
    remedies = remedies or [f"Install {next(filter(None, packages), 'a fusion executor for it')}."]
    message = f"No installed executor can fuse for {device_type}, so programs there run no faster than in eager."
    warnings.warn("\n  ".join([message, *remedies]), PluginWarning, stacklevel=2)


def resolve_executors(executors: Iterable[Executor | str | None] | None) -> tuple[Executor, ...]:
    """Turn a list of executors and names into executors. `None` gives the default ones.

    Those that cannot run here are left out.
    """
    if executors is None:
        return get_default_executors()
    installed = {name.lower(): executor for name, executor in installed_executors().items()}
    resolved = []
    is_single = isinstance(executors, (str, Executor)) or not isinstance(executors, Iterable)
    for executor in [executors] if is_single else executors:
        if isinstance(executor, str):
            if executor.lower() not in installed:
                raise ValueError(f"There is no executor {executor!r}.{suggestion(executor, installed)}")
            executor = installed[executor.lower()]
        if executor is None:  # what `get_executor` gives for one that cannot run here
            continue
        if not isinstance(executor, Executor):
            raise TypeError(f"executors= takes executors or their names, not {executor!r}")
        if reason := executor.unavailable():
            warnings.warn(f"The executor {executor.name!r} is left out: {reason}", PluginWarning, stacklevel=2)
        else:
            resolve_implementations(executor)
            resolved.append(executor)
    return tuple(dict.fromkeys(resolved))


def add_executor_lists(first: Iterable[Executor | str], second: Iterable[Executor | str]) -> list[Executor]:
    """Join two lists of executors or names, without repeats."""
    return list(resolve_executors([*first, *second]))
