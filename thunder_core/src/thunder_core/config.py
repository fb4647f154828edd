"""Settings from the environment, `thunder.toml` and `[tool.thunder]` in `pyproject.toml`. The nearest wins."""

from __future__ import annotations

import codecs
import difflib
import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs
import platformdirs

from thunder_core.errors import ConfigError

__all__ = [
    "cache_directory", "jit_is_off", "load_config",
]  # fmt: skip

_OFF = ("0", "false", "no", "off")
_KEYS = ("disable", "enable", "priority", "options")


@attrs.frozen
class Setting:
    """A value, and the file or the variable that it comes from."""

    value: Any
    origin: str


@attrs.define
class Config:
    """The settings from files and the environment. Executors are keyed by their names in lower case."""

    enabled: dict[str, Setting] = attrs.Factory(dict)
    priority: dict[str, Setting] = attrs.Factory(dict)
    options: dict[str, Setting] = attrs.Factory(dict)
    files: list[Path] = attrs.Factory(list)


def jit_is_off() -> bool:
    """Whether `THUNDER_JIT` turns compilation off."""
    return os.environ.get("THUNDER_JIT", "").strip().lower() in _OFF


def saves_programs() -> bool:
    """Whether programs are kept on disk, which `THUNDER_SAVE_PROGRAMS=0` turns off."""
    return os.environ.get("THUNDER_SAVE_PROGRAMS", "").strip().lower() not in _OFF


def verifies_traces() -> bool:
    """Whether `THUNDER_VERIFY` turns the verifier on."""
    return os.environ.get("THUNDER_VERIFY", "").strip().lower() not in ("", *_OFF)


def cache_directory() -> Path:
    """The folder of the disk store."""
    return Path(os.environ.get("THUNDER_CACHE_DIR") or platformdirs.user_cache_dir("thunder")).expanduser()


def suggestion(name: str, valid: Iterable[str]) -> str:
    """A sentence that names the valid word nearest to a mistaken one, or nothing."""
    nearest = difflib.get_close_matches(name, list(valid), n=1, cutoff=0)
    return f" The nearest valid one is {nearest[0]!r}." if nearest else ""


def load_config() -> Config:
    """Read the settings that are in force now."""
    config = Config()
    for path in _files():
        table: Any = _read(path)
        if path.name == "pyproject.toml":
            table = _lowered(_lowered(table).get("tool", {})).get("thunder")
        if table is not None:
            _apply(config, table, str(path))
            config.files.append(path)
    for variable, enabled in (("THUNDER_ENABLE", True), ("THUNDER_DISABLE", False)):
        for name in os.environ.get(variable, "").replace(",", " ").split():
            config.enabled[name.lower()] = Setting(enabled, variable)
    return config


def _files() -> list[Path]:
    """The files that apply, farthest first."""
    try:
        folders = [Path.cwd(), *Path.cwd().parents]
    except OSError:  # the working directory has been deleted
        folders = []

    def nearest(name: str) -> list[Path]:
        return [folder / name for folder in folders if os.path.isfile(folder / name)][:1]

    if named := os.environ.get("THUNDER_CONFIG"):
        if not Path(named).expanduser().is_file():
            raise ConfigError(f"THUNDER_CONFIG names {named}, which is not a file")
        return [*nearest("pyproject.toml"), Path(named).expanduser()]
    return [*nearest("pyproject.toml"), *nearest("thunder.toml")]


def _read(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")
        if path.name == "pyproject.toml" and "thunder" not in text.lower():
            return {}  # not ours, so its faults are not ours to report
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise ConfigError(f"{path}: {error}") from None


def _lowered(table: Any) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in table.items()} if isinstance(table, dict) else {}


def _apply(config: Config, table: Any, origin: str) -> None:
    def wrong(key: str, wanted: str, value: Any) -> ConfigError:
        return ConfigError(f"{origin}: {key!r} must be {wanted}, not {value!r}")

    if not isinstance(table, dict):
        raise wrong("tool.thunder", "a table", table)
    table = _lowered(table)
    for key in table.keys() - _KEYS:
        raise ConfigError(f"{origin}: there is no key {key!r}.{suggestion(key, _KEYS)}")
    for key in ("enable", "disable"):
        names = table.get(key, [])
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise wrong(key, "a list of executors' names", names)
        config.enabled.update((name.strip().lower(), Setting(key == "enable", origin)) for name in names)
    for key in ("priority", "options"):
        if not isinstance(table.get(key, {}), dict):
            raise wrong(key, "a table", table[key])
    for name, priority in _lowered(table.get("priority")).items():
        if type(priority) is not int:
            raise wrong(f"priority.{name}", "an integer", priority)
        config.priority[name] = Setting(priority, origin)
    config.options.update((name, Setting(value, origin)) for name, value in _lowered(table.get("options")).items())
