"""The core of Thunder: traces, the pipeline that transforms them, and the hooks through which plugins take part."""

from thunder_core.catalog import Catalog
from thunder_core.errors import (
    CannotCompile,
    CannotLoad,
    CannotSave,
    ConfigError,
    FallbackError,
    FallbackWarning,
    InvalidTrace,
    PluginWarning,
    SourceLocation,
)
from thunder_core.executors.base import FUEL_LEVEL, Decline, Executor, FusionExecutor, OperatorExecutor
from thunder_core.executors.kernels import FusionSpec, KernelExecutor, KernelSpec
from thunder_core.fusion.partition import Region
from thunder_core.ir.builder import Builder, tracectx
from thunder_core.ir.context import current_builder, current_trace, is_tracing
from thunder_core.ir.languages import Language
from thunder_core.ir.proxies import AnyProxy, FloatProxy, IntegerProxy, NumberProxy, Proxy, Storage, TensorProxy
from thunder_core.ir.rules import BatchingRule, ForwardRule, GradRule, Rule, get_grad, put_grad
from thunder_core.ir.sizes import Size
from thunder_core.ir.symbol import BoundSymbol, Symbol, Tag, names_in, proxies_in, swap_proxies, tensors_among
from thunder_core.ir.trace import Frame, Trace, from_trace, prune
from thunder_core.options import CompileData, Option, get_compile_data, get_compile_option
from thunder_core.pipeline.compilation import Compilation
from thunder_core.pipeline.frontends import Fallback, Frontend, Program, Tracer
from thunder_core.pipeline.lowering import DeferredTraces, Lowered
from thunder_core.pipeline.transforms import (
    Transform,
    transform,
)
from thunder_core.plugins import hookimpl

__version__ = "0.1.0+src"
"""The version of the core, which all of our packages share."""

__all__ = [
    "FUEL_LEVEL",
    "AnyProxy",
    "BatchingRule",
    "BoundSymbol",
    "Builder",
    "CannotCompile",
    "CannotLoad",
    "CannotSave",
    "Catalog",
    "Compilation",
    "CompileData",
    "ConfigError",
    "Decline",
    "DeferredTraces",
    "Executor",
    "Fallback",
    "FallbackError",
    "FallbackWarning",
    "FloatProxy",
    "ForwardRule",
    "Frame",
    "Frontend",
    "FusionExecutor",
    "FusionSpec",
    "GradRule",
    "IntegerProxy",
    "InvalidTrace",
    "KernelExecutor",
    "KernelSpec",
    "Language",
    "Lowered",
    "NumberProxy",
    "OperatorExecutor",
    "Option",
    "PluginWarning",
    "Program",
    "Proxy",
    "Region",
    "Rule",
    "Size",
    "SourceLocation",
    "Storage",
    "Symbol",
    "Tag",
    "TensorProxy",
    "Trace",
    "Tracer",
    "Transform",
    "__version__",
    "current_builder",
    "current_trace",
    "from_trace",
    "get_compile_data",
    "get_compile_option",
    "get_grad",
    "hookimpl",
    "is_tracing",
    "names_in",
    "proxies_in",
    "prune",
    "put_grad",
    "swap_proxies",
    "tensors_among",
    "tracectx",
    "transform",
]  # fmt: skip
