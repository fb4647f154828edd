"""The commands that show the state of an installation."""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import warnings
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from thunder_core import CompileData, PluginWarning, store
from thunder_core.config import cache_directory, jit_is_off, load_config
from thunder_core.executors.ranking import get_default_executors, installed_executors, priority_of, why_off
from thunder_core.plugins import registry


def show(tables: dict[str, list[dict[str, Any]]], as_json: bool) -> None:
    """Print tables by their titles, or as JSON."""
    if as_json:
        print(json.dumps(tables, indent=2, default=str))
        return
    for title, rows in tables.items():
        if not rows:
            Console().print(f"{title}: none", "")
            continue
        table = Table(title=title, title_justify="left", box=None, min_width=30)
        for column in rows[0]:
            table.add_column(column, overflow="fold")
        for row in rows:
            table.add_row(*(Text("" if value is None else str(value)) for value in row.values()))
        Console().print(table, "")


def plugins(arguments: argparse.Namespace) -> None:
    """Print the installed plugins and executors, and why each is on or off."""
    config = load_config()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PluginWarning)  # the table says the same
        found = registry()
        executors = installed_executors()
    packages = [
        {
            "plugin": name,
            "package": package,
            "version": importlib.metadata.version(package),
            "problem": found.failures.get(name),
        }
        for name, package in found.distributions.items()
    ]
    failed = found.failures.keys() - found.distributions.keys()
    packages += [
        {"plugin": name, "package": None, "version": None, "problem": found.failures[name]} for name in sorted(failed)
    ]
    rows = []
    for name, executor in executors.items():
        reason = why_off(executor, config)
        setting = config.enabled.get(name.lower())
        if executor.always:
            enabled_by = "always on"
        elif setting:
            enabled_by = f"enabled by {setting.origin}"
        else:
            enabled_by = "on by default"
        row = {"executor": name, "version": executor.version, "priority": priority_of(executor, config)}
        rows.append(row | {"enabled": reason is None, "why": reason or enabled_by})
    show(
        {"plugins": packages, "executors": sorted(rows, key=lambda row: (-row["priority"], row["executor"]))},
        arguments.json,
    )


def config(arguments: argparse.Namespace) -> None:
    """Print the settings in force, and where each comes from."""
    data = CompileData(None)  # it checks the options, as `jit` would
    found = data.config
    get_default_executors(found)  # and this warns about names
    groups = {"enable": found.enabled, "priority": found.priority, "options": found.options}
    settings = [
        {"setting": f"{group}.{name}", "value": setting.value, "from": setting.origin}
        for group, table in groups.items()
        for name, setting in sorted(table.items())
    ]
    if jit_is_off():
        settings.append({"setting": "jit", "value": False, "from": "THUNDER_JIT"})
    show({"files": [{"path": str(path)} for path in found.files], "settings": settings}, arguments.json)


def cache(arguments: argparse.Namespace) -> None:
    """Print the size of the disk cache, or empty it."""
    files = store.files()
    row = {
        "directory": str(cache_directory()),
        "files": len(files),
        "bytes": sum(path.stat().st_size for path in files),
    }
    if arguments.action == "clear":
        for path in files:
            path.unlink(missing_ok=True)
    show({"cache" if arguments.action == "info" else "removed": [row]}, arguments.json)
