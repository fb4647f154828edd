"""The core of Thunder: traces, the pipeline that transforms them, and the hooks through which plugins take part."""

from thunder_core.building import FusionSpec, KernelExecutor, KernelSpec
from thunder_core.context import current_trace, is_tracing, tracectx
from thunder_core.errors import CannotCompile, ConfigError, FallbackError, FallbackWarning, SourceLocation
from thunder_core.executors import FUEL_LEVEL, Decline, Executor, FusionExecutor, OperatorExecutor
from thunder_core.frontends import Fallback, Frontend, Program, Tracer
from thunder_core.grads import GradRule, get_grad, put_grad
from thunder_core.languages import Language
from thunder_core.options import CompileData, Option, get_compile_data, get_compile_option
from thunder_core.partition import Region
from thunder_core.plugins import hookimpl
from thunder_core.proxies import AnyProxy, FloatProxy, IntegerProxy, NumberProxy, Proxy, TensorProxy
from thunder_core.sizes import Size
from thunder_core.symbol import BoundSymbol, Symbol, Tag
from thunder_core.trace import Trace, from_trace
from thunder_core.transforms import AdditionalTransform, EarlyTransform, PostOptimizationTransform, Transform, transform

__version__ = "0.1.0+src"

__all__ = [
    "FUEL_LEVEL", "AdditionalTransform", "AnyProxy", "BoundSymbol", "CannotCompile", "CompileData", "ConfigError",
    "Decline", "EarlyTransform", "Executor", "Fallback", "FallbackError", "FallbackWarning", "FloatProxy", "Frontend",
    "FusionExecutor", "FusionSpec", "GradRule", "IntegerProxy", "KernelExecutor", "KernelSpec", "Language",
    "NumberProxy", "OperatorExecutor", "Option", "PostOptimizationTransform", "Program", "Proxy", "Region", "Size",
    "SourceLocation", "Symbol", "Tag", "TensorProxy", "Trace", "Tracer", "Transform", "current_trace", "from_trace",
    "get_compile_data", "get_compile_option", "get_grad", "hookimpl", "is_tracing", "put_grad", "tracectx", "transform",
]  # fmt: skip
