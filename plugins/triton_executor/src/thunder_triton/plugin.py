"""What this package contributes to Thunder."""

from thunder_core import Executor, Option, Transform, hookimpl
from thunder_triton.attention import attend_few_queries
from thunder_triton.executor import AUTOTUNE, triton_executor
from thunder_triton.padding import pad_odd_products
from thunder_triton.transforms import mark_half_precision, trust_own_results

THUNDER_HOOK_VERSION = 1


@hookimpl
def thunder_executors() -> list[Executor]:
    return [triton_executor]


@hookimpl
def thunder_transforms() -> list[Transform]:
    return [mark_half_precision, pad_odd_products, attend_few_queries, trust_own_results]


@hookimpl
def thunder_options() -> list[Option]:
    return [Option("autotune", AUTOTUNE, bool)]
