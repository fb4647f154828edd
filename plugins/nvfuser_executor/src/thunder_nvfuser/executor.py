"""The `nvfuser` executor."""

from __future__ import annotations

from thunder_core import FusionExecutor
from thunder_nvfuser.library import why_unavailable


class NvFuserExecutor(FusionExecutor):
    def __init__(self) -> None:
        super().__init__("nvfuser", priority=300)

    def unavailable(self) -> str | None:
        return why_unavailable()


nvfuser_executor = NvFuserExecutor()
