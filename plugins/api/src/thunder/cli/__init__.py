"""The `thunder` command."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from thunder_core import ConfigError, __version__


class UsageError(Exception):
    """Something that the user can mend. It is printed without a traceback."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="thunder", description="A source-to-source compiler for PyTorch.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, handler: str, help: str, table: bool = False) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=help, description=help)
        subparser.set_defaults(handler=handler)
        if table:
            subparser.add_argument("--json", action="store_true", help="print JSON instead of a table")
        return subparser

    demo = command("demo", "demo.run", "compile a model, check it against eager and time both")
    demo.add_argument("--model", help="a Hugging Face model's name or folder, instead of the built-in GPT")
    command("plugins", "status.plugins", "list the plugins and executors, and why each is on or off", table=True)
    command("config", "status.config", "show the settings in force, and where each comes from", table=True)
    cache = command("cache", "status.cache", "show or empty the disk cache", table=True)
    cache.add_argument("action", choices=["info", "clear"])
    bench = command("bench", "bench.run", "time a program in eager PyTorch and compiled", table=True)
    bench.add_argument("target", metavar="FILE:FUNCTION", help="a function that returns (program, arguments)")
    profile = command("profile", "profile.run", "show where a program's time and memory go", table=True)
    profile.add_argument("target", metavar="FILE:FUNCTION", help="a function that returns (program, arguments)")
    profile.add_argument("--html", metavar="PATH", help="also write a page with the timeline and the memory curve")
    new = command("new-plugin", "scaffold.run", "write an installable plugin into a new folder")
    new.add_argument("name")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    arguments = _parser().parse_args(argv)
    module, _, function = arguments.handler.partition(".")
    try:
        return int(getattr(importlib.import_module(f"thunder.cli.{module}"), function)(arguments) or 0)
    except (UsageError, ConfigError) as error:
        print(f"thunder: {error}", file=sys.stderr)
        return 2
