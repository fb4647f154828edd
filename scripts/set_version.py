"""Set the version of every package, and every pin of one package on another.

python scripts/set_version.py 0.2.0+src
"""

import re
import sys
import tomllib
from pathlib import Path

PATTERNS = (
    "pyproject.toml",
    "thunder_core/pyproject.toml",
    "thunder_core/src/thunder_core/__init__.py",
    "plugins/*/pyproject.toml",
    "README.md",
    "docs/*.md",
)


def set_version(root: Path, new: str) -> None:
    if not re.fullmatch(r"\d+(\.\d+)*((a|b|rc)\d+)?(\+[a-z0-9.]+)?", new):
        raise SystemExit(f"{new!r} is not a version, as 0.2.0 and 0.2.0+src are")
    old = re.escape(tomllib.loads((root / "pyproject.toml").read_text())["project"]["version"])
    ours = re.compile(rf'(version = "|__version__ = "|thunder-[\w\[\]-]+==|`==){old}(?![\w.+])')
    for path in (path for pattern in PATTERNS for path in root.glob(pattern)):
        path.write_text(ours.sub(lambda match: match[1] + new, path.read_text()))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    set_version(Path(__file__).parents[1], sys.argv[1])
