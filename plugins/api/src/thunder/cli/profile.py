"""`thunder profile FILE:FUNCTION`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import attrs

from thunder.cli import UsageError
from thunder.cli.bench import load_workload
from thunder.profiling import Profile, profile


def _as_data(found: Profile) -> dict[str, Any]:
    data = attrs.asdict(found, filter=lambda field, _: field.name not in ("steps", "eager_lines", "curve"))
    for name in ("lines", "modules", "kernels"):
        costs = getattr(found, name)
        data[name] = [attrs.asdict(c) | {"seconds": c.seconds, "share_of_peak": c.share_of_peak} for c in costs]
    return data


def run(arguments: argparse.Namespace) -> None:
    """Profile a workload, print the tables, and write the page if it is asked for."""
    if arguments.html and not Path(arguments.html).parent.is_dir():
        raise UsageError(f"cannot write {arguments.html}: there is no such folder")
    program, args = load_workload(arguments.target)
    found = profile(program, *args)
    print(json.dumps(_as_data(found), indent=2) if arguments.json else found)
    if arguments.html:
        try:
            found.save(arguments.html)
        except OSError as error:
            raise UsageError(f"cannot write {arguments.html}: {error.strerror}") from None
