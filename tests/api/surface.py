"""The public names and their signatures. After adding one, record it:

python tests/api/surface.py > tests/api/public_api.txt
"""

import enum
import importlib
import inspect
import types

from thunder_core import Symbol

LANGUAGES = ("thunder.torch", "thunder.numpy", "thunder.clang", "thunder.prims")
MODULES = """
    thunder thunder.common thunder.examine thunder.extend thunder.functional thunder.distributed
    thunder.distributed.prims thunder.core.compile_data thunder.core.devices thunder.core.dtypes thunder.core.options
    thunder.core.proxies thunder.core.pytree thunder.core.symbol thunder.core.trace thunder.core.transform_common
    thunder.core.transforms thunder.core.vjp_utils thunder.executors.cudnnex thunder.executors.nvfuserex
    thunder.executors.pythonex thunder.executors.sdpaex thunder.executors.torchex thunder_core thunder_core.testing
    thunder_dynamo
""".split()  # noqa: SIM905
MEMBERS = {
    "BoundSymbol": "sym args kwargs output subsymbols flat_proxy_args flat_proxy_outs",
    "CompileStats": "cache_hits cache_misses last_traces last_backward_traces",
    "EarlyTransform": "transform_traces",
    "Executor": "register_implementation unavailable",
    "FusionExecutor": "can_fuse compile_region fuses_shape_only get_fuel set_fuel",
    "KernelExecutor": "region_key lower build load",
    "OperatorExecutor": "register_operator",
    "Region": "lines primitives inputs outputs",
    "Symbol": "name id is_prim is_fusion executor tags",
    "Trace": "args body bound_symbols output provenance python python_callable rewrite with_body",
    "Transform": "transform_trace",
}
MADE_FOR_THE_USER = ("BoundSymbol", "CompileData", "CompileStats", "Region", "Size", "Symbol", "ThunderModule", "Trace")


def public_names(module):
    names = dir(module) if module.__name__ == "thunder" else getattr(module, "__all__", None)
    if names is None:
        names = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
        names = [name for name in names if not getattr(getattr(module, name), "__module__", "").startswith("typing")]
    return sorted(name for name in set(names) if not isinstance(getattr(module, name), types.ModuleType))


def signature(value):
    """Without annotations, which promise nothing to a caller."""
    if isinstance(value, type) and issubclass(value, enum.Enum):
        return f": {' '.join(sorted(value.__members__))}"
    if isinstance(value, type) and issubclass(value, BaseException):
        return ""
    if isinstance(value, type) and (value.__name__ in MADE_FOR_THE_USER or not value.__module__.startswith("thunder")):
        return ""
    try:
        found = inspect.signature(value.meta if isinstance(value, Symbol) else value)
    except (TypeError, ValueError):
        return ""
    parameters = [
        parameter.replace(
            annotation=parameter.empty, default=... if "0x" in repr(parameter.default) else parameter.default
        )
        for parameter in found.parameters.values()
    ]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def surface():
    described = set()
    for path in (*MODULES, *LANGUAGES):
        module = importlib.import_module(path)
        for name in public_names(module):
            value = getattr(module, name)
            yield f"{path}.{name}{signature(value)}"
            if name in MEMBERS and name not in described:
                described.add(name)
                yield from (f"{name}.{member}{signature(getattr(value, member))}" for member in MEMBERS[name].split())


if __name__ == "__main__":
    print(*surface(), sep="\n")
