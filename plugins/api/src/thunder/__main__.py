"""Runs the `thunder` command, as `python -m thunder`."""

import sys

from thunder.cli import main

sys.exit(main())
