"""`thunder.profile`: where a call's time and memory go."""

from thunder.profiling.results import Profile
from thunder.profiling.runs import profile

__all__ = ["Profile", "profile"]
