"""Keeps the example tensors that the program holds while it is traced, and the proxy of each."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_core import AnyProxy, CannotCompile, NumberProxy, Size, Storage, TensorProxy
from thunder_core.ir import layout
from thunder_core.ir.journal import Journal
from thunder_core.ir.sizes import example
from thunder_core.private import is_hooked_view
from thunder_prims.dtypes import is_inexact
from thunder_python_frontend import private
from thunder_python_frontend.recording.data_sizes import DataSizes
from thunder_python_frontend.recording.journal import AtenJournal
from thunder_torch_ops.dispatch.lazy import LazyMemory
from thunder_torch_ops.dispatch.overlay import Geometry
from thunder_torch_ops.private import are_transforms_active, is_batched, outside_transforms


def _are_samples_of_integers(index: Any) -> bool:
    """Whether an index has only tensors, one of which is a single integer for each sample of a `vmap`."""
    parts = index if type(index) is tuple else (index,)
    if not all(isinstance(part, torch.Tensor) for part in parts):
        return False
    return any(is_batched(part) and part.ndim == 0 and part.dtype in (torch.int32, torch.int64) for part in parts)


class _History(torch.autograd.Function):
    """Makes tensors depend on others, as far as `requires_grad` and `grad_fn` can tell. Its gradients are zeros."""

    @staticmethod
    def forward(ctx: Any, values: Sequence[torch.Tensor], *parents: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.parents = [(parent.shape, parent.dtype, parent.device) for parent in parents]
        ctx.values = [(value.shape, value.dtype, value.device) for value in values]
        return tuple(value.data for value in values)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[torch.Tensor, ...]:
        return tuple(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.values)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        zeros = (torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.parents)
        return None, *(zero.requires_grad_(torch.is_grad_enabled() and zero.is_floating_point()) + 0 for zero in zeros)


def with_history(values: Sequence[torch.Tensor], parents: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Give aliases of `values` that autograd takes to have been computed from `parents`."""
    if are_transforms_active():  # they would need rules for the function, and have them for `where`
        return tuple(functools.reduce(_depending_on, parents, value) for value in values)
    aliases: tuple[torch.Tensor, ...] = _History.apply(values, *parents)
    return aliases


def _depending_on(value: torch.Tensor, parent: torch.Tensor) -> torch.Tensor:
    never = torch.zeros((), dtype=torch.bool, device=value.device)
    return torch.where(never, parent.sum().to(value.device, value.dtype), value)


def zeros_strided(shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Make a tensor of zeros with these strides."""
    count = Geometry(dtype, tuple(shape), tuple(strides)).nbytes // dtype.itemsize
    return torch.zeros(count, dtype=dtype, device=device).as_strided_(shape, strides)


def require_ordinary(tensor: torch.Tensor) -> None:
    """Raise `CannotCompile` unless this is a plain strided tensor or parameter."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise CannotCompile(f"it uses a {type(tensor).__name__}, which is a subclass of Tensor")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise CannotCompile("it uses a sparse, nested or quantized tensor")
    if tensor.is_neg():
        raise CannotCompile("it uses a lazily negated tensor")


class Examples:
    """Maps the tensors of one tracing to their proxies.

    Operators never see an external tensor, only an alias: the same memory, with a history of its own. No operator
    changes that memory, and the tensors that operators give hold no values: see `LazyMemory`.
    """

    def __init__(self, journal: Journal | None) -> None:
        self._proxies: dict[int, tuple[Any, TensorProxy]] = {}
        self._aliases: dict[int, torch.Tensor] = {}
        self._arguments: dict[int, TensorProxy] = {}
        self._originals: dict[int, torch.Tensor] = {}
        self._outer_watchers = private.count_watchers()
        self.journal = journal if isinstance(journal, AtenJournal) else AtenJournal()
        self.journal.start(())
        self.memory = LazyMemory(self._held, self.journal.draws)
        self.placeholder_storages: set[Storage] = set()  # memory whose example values are placeholders
        self.has_placeholder_gradients = False
        self.data_sizes = DataSizes()

    def close(self) -> None:
        """Drop every tensor, and any dispatch mode that an interrupt has left on."""
        private.remove_watchers(self._outer_watchers)
        for table in (self._proxies, self._aliases, self._originals, vars(self.memory)):
            table.clear()

    def add_external(self, tensor: torch.Tensor, proxy: TensorProxy) -> None:
        """Register an external tensor as the argument `proxy`."""
        with outside_transforms(), torch.inference_mode(tensor.is_inference()), torch.enable_grad():
            alias = tensor.data.requires_grad_(tensor.requires_grad)
            if not tensor.is_leaf:
                (alias,) = with_history([alias], [alias])
        self._aliases[id(tensor)] = alias
        self._originals[id(alias)] = tensor
        self._arguments[id(tensor)] = proxy
        self.bind(tensor, proxy)

    def argument(self, tensor: torch.Tensor) -> TensorProxy:
        """The proxy that an external tensor had at the start."""
        return self._arguments[id(tensor)]

    @property
    def external(self) -> list[torch.Tensor]:
        """The external tensors, in the order of their first use."""
        return list(self._originals.values())

    def is_external(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor existed before the call."""
        return id(tensor) in self._aliases

    def bind(self, tensor: torch.Tensor, proxy: TensorProxy) -> None:
        """Let `proxy` stand for a tensor from now on."""
        # Weakly, so that tracing holds no more memory than the eager call would.
        proxies = self._proxies
        key = id(tensor)
        proxies[key] = weakref.ref(tensor, lambda _: proxies.pop(key, None)), proxy

    def knows(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor has a proxy."""
        return id(tensor) in self._proxies

    def proxy(self, value: object) -> Any:
        """Give the proxy of a tensor, and any other value as it is."""
        if not isinstance(value, torch.Tensor):
            return value
        found = self._proxies.get(id(self.visible(value)))
        if found is None and type(value) not in (torch.Tensor, torch.nn.Parameter):
            raise CannotCompile(f"it gives a {type(value).__name__} to autograd inside the call")
        if found is None:
            raise CannotCompile("it uses a tensor that came from code which cannot be traced")
        return found[1]

    def real(self, value: object) -> Any:
        """Give what an operator really runs on for an argument: an alias, or the example of a symbolic number."""
        if isinstance(value, torch.Tensor):
            return self._aliases.get(id(value), value)
        if isinstance(value, Size):
            return value.example
        return value.value if isinstance(value, (NumberProxy, AnyProxy)) else value

    def visible(self, value: object) -> Any:
        """Give what the program gets for a result: the external tensor in place of its alias."""
        return self._originals.get(id(value), value)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function of PyTorch's on examples."""
        if function is torch.Tensor.__getitem__ and _are_samples_of_integers(args[1]):
            # PyTorch 2.10 would read their values, and `flex_attention` too turns to this operator for that reason.
            function, args = torch.ops.aten.index, (args[0], args[1] if type(args[1]) is tuple else (args[1],))
        return self.memory.run(function, *args, **kwargs)

    def _held(self) -> list[torch.Tensor]:
        tensors = (reference() for reference, _ in list(self._proxies.values()))
        return [tensor for tensor in tensors if tensor is not None]

    def by_name(self) -> dict[str, torch.Tensor]:
        """What operators run on for each tensor that the program can still name, by the name of its proxy."""
        return {self.proxy(tensor).name: self.real(tensor) for tensor in self._held()}

    def placeholder(self, value: object, parents: Sequence[torch.Tensor]) -> Any:
        """Give zeros in place of a result that must not be computed twice."""
        if not isinstance(value, TensorProxy):
            return value
        shape, strides = ([example(size) for size in sizes] for sizes in (value.shape, value.strides))
        tensor = self.run(zeros_strided, shape, strides, value.dtype, value.device)
        if is_inexact(value.dtype) or are_transforms_active():
            (tensor,) = self.run(with_history, [tensor], parents)
        self.placeholder_storages.add(value.storage)
        self.bind(tensor, value)
        return tensor

    def parameters(self) -> frozenset[str]:
        """The names of the external tensors that only an optimizer overwrites."""
        leaves = (t for t in self.external if isinstance(t, torch.nn.Parameter) or (t.requires_grad and t.is_leaf))
        return frozenset(self.argument(tensor).name for tensor in leaves)

    def weights(self) -> frozenset[str]:
        """The names of the external tensors that are a `Parameter`."""
        return frozenset(self.argument(t).name for t in self.external if isinstance(t, torch.nn.Parameter))

    def hooked_views(self) -> frozenset[str]:
        """The names of the external tensors that are views with a hook or `retain_grad`."""
        return frozenset(self.argument(t).name for t in self.external if is_hooked_view(t))

    def overlapping(self) -> frozenset[str]:
        """The names of the external tensors whose memory meets another's."""
        tensors = self.external
        return frozenset(self.argument(tensors[index]).name for index in layout.overlapping(tensors))
