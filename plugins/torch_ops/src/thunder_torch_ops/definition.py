"""How an operator of the torch language is declared.

A decomposition is written in `clang`, whose operators its proxies have. It validates nothing: the recorder also runs
PyTorch's own function, which raises eager's errors and shows the strides that the result must have.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from thunder_core import Language, Symbol, Tag, TensorProxy
from thunder_core.pytree import tree_leaves
from thunder_prims import clang, prims
from thunder_prims.dtypes import accumulation_dtype, result_type, to_float
from thunder_prims.tags import OperatorTag

__all__ = ["Undecomposed", "language", "opaque_if", "path_of", "resolve", "spellings", "widened", "with_out"]

language = Language("torch", is_default=True)

MaybeTensor = TensorProxy | None

_NAMESPACES: dict[str, Any] = {
    "torch": torch,
    "torch.Tensor": torch.Tensor,
    "torch.nn.functional": torch.nn.functional,
    "torch.special": torch.special,
    "torch.linalg": torch.linalg,
    "torch.fft": torch.fft,
}
_PATHS: dict[Any, str] = {}


class Undecomposed(NotImplementedError):
    """An operator has no decomposition for these arguments. The call becomes an opaque symbol."""


def opaque_if(condition: Any, what: str) -> None:
    """Give up a decomposition if `condition` holds, so that PyTorch runs the call.

    `what` names the case for `explain`.
    """
    if condition:
        raise Undecomposed(what)


def real_only(*values: Any) -> None:
    """Give up a decomposition if any of the values is complex."""
    complex_ = (isinstance(v, complex) or (isinstance(v, TensorProxy) and v.dtype.is_complex) for v in values)
    opaque_if(any(complex_), "complex numbers")


def path_of(function: Any) -> str:
    """The dotted name under which users know a function of PyTorch's."""
    if function not in _PATHS:
        name = getattr(function, "__name__", type(function).__name__)
        spellings = ((prefix, n) for prefix in _NAMESPACES for n in (name, name.partition("_")[2]))
        found = next((f"{p}.{n}" for p, n in spellings if getattr(_NAMESPACES[p], n, None) is function), None)
        _PATHS[function] = found or f"{getattr(function, '__module__', None) or 'torch'}.{name}"
    return _PATHS[function]


def resolve(path: str) -> Any:
    """The function at a dotted path, or `None` in a version of PyTorch that lacks it."""
    found: Any = torch
    for name in path.split(".")[1:]:
        found = getattr(found, name, None)
    return found


def define(name: str, meta: Callable[..., Any], paths: Iterable[str], **fields: Any) -> Symbol:
    """A symbol that stands for the functions at `paths`. The first is its id, and what runs it when it is unfused."""
    functions = {path: function for path in paths if (function := resolve(path)) is not None}
    fields.setdefault("python_impl", next(iter(functions.values()), None))
    symbol = Symbol(
        name,
        meta,
        next(iter(functions), f"torch.{name}"),
        module="ltorch",
        calls_pytorch=True,
        language="clang",
        **fields,
    )
    language.symbols[symbol.id] = symbol
    for path, function in functions.items():
        _PATHS.setdefault(function, path)
        language.functions[function] = language.symbols[path] = symbol
        if path.startswith("torch.Tensor."):
            language.methods[path.removeprefix("torch.Tensor.")] = symbol
    return symbol


def spellings(*names: str) -> list[str]:
    """The dotted paths for short names.

    A bare one stands for `torch.NAME` and the method, and `F.NAME` for only that.
    """
    paths = []
    for name in names:
        paths += (
            [f"torch.{name.replace('F.', 'nn.functional.')}"]
            if "." in name
            else [f"torch.{name}", f"torch.Tensor.{name}"]
        )
    return [path.replace("torch.torch.", "torch.") for path in paths]


def torch_symbol(
    *names: str, tags: Iterable[str] = (), selective: bool = False, **fields: Any
) -> Callable[[Callable[..., Any]], Symbol]:
    """Declare an operator by its decomposition, or by a meta that only describes its result.

    With no names it stands for the function and the method that are called as it is. Their in-place forms come with it,
    and those of a `selective` one leave alone the elements that it does not change.
    """

    def declare(meta: Callable[..., Any]) -> Symbol:
        paths = spellings(*names or [meta.__name__])
        symbol = define(meta.__name__, meta, paths, tags=frozenset(tags), **fields)
        in_place_paths = [f"{path}_" for path in paths if not path.endswith("_") and resolve(f"{path}_")]
        if in_place_paths and Tag.VIEW not in symbol.tags:
            define(
                f"{symbol.name}_", in_place(symbol), in_place_paths, tags={OperatorTag.SELECTIVE} if selective else ()
            )
        return symbol

    return declare


def composite(python_impl: Callable[..., Any] | None = None, **fields: Any) -> Callable[[Callable[..., Any]], Symbol]:
    """Declare an operator that has no public function, such as a backward kernel. `python_impl` runs it unfused."""
    return lambda meta: define(meta.__name__, meta, (), python_impl=python_impl, **fields)


def write(value: Any, destination: TensorProxy) -> TensorProxy:
    """Store a tensor or a number, broadcast and converted."""
    if isinstance(value, TensorProxy):
        value = value if value.device == destination.device else prims.device_put(value, destination.device)
        if value.ndim > destination.ndim:
            value = clang.reshape(value, value.shape[value.ndim - destination.ndim :])
        value = clang.expand(clang.convert(value, destination.dtype), destination.shape)
    else:
        value = clang.full_like(destination, clang.as_dtype(value, destination.dtype))
    prims.copy_(value, destination)
    return destination


def in_place(pure: Callable[..., Any]) -> Callable[..., TensorProxy]:
    """The in-place form of a pure operator: it writes the result to its first argument."""
    return lambda input, *args, **kwargs: write(pure(input, *args, **kwargs), input)


def with_out(pure: Callable[..., Any], out: Any, args: Any, kwargs: Any) -> Any:
    """The call of an operator with `out=`."""
    results = tree_leaves(pure(*args, **kwargs))
    targets = tree_leaves(out)
    for result, target in zip(results, targets, strict=True):
        opaque_if(result.shape != target.shape, "out= has to be resized")
        opaque_if(result.dtype != target.dtype, "out= has another dtype")
        write(result, target)
    return out


def shape_argument(sizes: tuple[Any, ...], keyword: Any = None) -> tuple[Any, ...]:
    """The sizes of `f(2, 3)`, `f((2, 3))` or `f(size=(2, 3))`."""
    sizes = (keyword,) if keyword is not None else sizes
    sizes = tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)) else sizes
    opaque_if(any(isinstance(size, (TensorProxy, torch.dtype)) for size in sizes), "sizes that are not numbers")
    return sizes


def adapt(function: Callable[..., Any], *names: str) -> None:
    """Have PyTorch's functions of these names record what `function` does, with no symbol of their own."""
    for path in spellings(*names):
        if (original := resolve(path)) is not None:
            language.functions[original] = function
        if path.startswith("torch.Tensor."):
            language.methods[path.removeprefix("torch.Tensor.")] = function


def adapter(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`adapt` as a decorator."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        adapt(function, *names)
        return function

    return register


def widened(value: Any) -> Any:
    """A tensor of a half type, in float32."""
    return clang.convert(value, accumulation_dtype(value.dtype)) if isinstance(value, TensorProxy) else value


def in_float(formula: Callable[..., TensorProxy]) -> Callable[..., TensorProxy]:
    """Promote a formula's tensors to one real floating dtype, compute in at least float32, and round once."""

    @functools.wraps(formula)
    def promoted(*args: Any, **kwargs: Any) -> TensorProxy:
        values = (*args, *kwargs.values())
        real_only(*values)
        dtype = to_float(result_type(*(value for value in values if isinstance(value, TensorProxy))))

        def prepare(value: Any) -> Any:
            return widened(clang.convert(value, dtype)) if isinstance(value, TensorProxy) else value

        return clang.convert(formula(*map(prepare, args), **{k: prepare(v) for k, v in kwargs.items()}), dtype)

    return promoted


def named_results(operator: str, *results: TensorProxy) -> Any:
    """The results in the named tuple that this operator of PyTorch's returns."""
    return getattr(torch.return_types, operator)(results)
