"""Remembers what a call changes, so that each run of a profile starts alike and the last leaves no sign."""

from __future__ import annotations

import contextlib
import random
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from thunder_core.pytree import tree_leaves

_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """The memory of an ordinary dense tensor."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided or tensor.is_meta:
        return None
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):  # it is one of `vmap` or `grad`
        return None


def _as_tensor(storage: torch.UntypedStorage) -> Tensor:
    dtype = torch.uint8 if storage.nbytes() % 8 else torch.int64  # which compares faster
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


class Snapshot:
    """The state before a call. Tensors, modules and optimizers are noted as an eager call first meets them."""

    def __init__(self, arguments: Any) -> None:
        self.has_run_backward = False
        self.tensors: dict[int, tuple[Tensor, Tensor | None]] = {}  # each with its gradient
        self.names: dict[int, str] = {}  # of parameters and buffers, by id
        self.optimizers: list[torch.optim.Optimizer] = []
        self._values: dict[int, tuple[torch.UntypedStorage, Tensor]] = {}  # the copies are on the CPU
        self._undoings: list[Callable[[], object]] = []
        self._last_undoings: list[Callable[[], object]] = []
        self._seen: dict[int, Any] = {}
        self._note_generators()
        self._note_object(arguments, self._undoings)

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Note what the eager call in the block meets."""
        with (
            nn.modules.module.register_module_forward_pre_hook(self._note_module),
            register_optimizer_step_pre_hook(self._note_optimizer),
            _FirstSight(self),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", ".* when there are global hooks on modules")  # ours may well fire twice
            yield

    def restore(self, *, is_last: bool = False) -> None:
        """Put the state back. Optimizers keep theirs until the last time, so that they run as in a later step."""
        for undo in self._undoings + self._last_undoings * is_last:
            undo()
        for storage, old in self._values.values():
            if storage.nbytes() == old.nbytes and not torch.equal(_as_tensor(storage).cpu(), old):
                _as_tensor(storage).copy_(old)  # through an alias, so that the graphs that have saved it stay valid
        for tensor, grad in self.tensors.values():
            if tensor.is_leaf and tensor.grad is not grad:
                tensor.grad = grad

    def note_tensor(self, tensor: Tensor) -> None:
        """Remember a tensor's values and its gradient."""
        if id(tensor) in self.tensors or nn.parameter.is_lazy(tensor):
            return
        self.tensors[id(tensor)] = tensor, None
        grad = tensor.grad if tensor.is_leaf else None
        self.tensors[id(tensor)] = tensor, grad
        for each in (tensor,) if grad is None else (tensor, grad):
            if (storage := storage_of(each)) is None:
                if tensor.requires_grad and tensor.is_leaf:  # a sparse or a subclass's, which an optimizer may write
                    self._undoings.append(_copying_back(each))
            elif id(storage) not in self._values:
                self._values[id(storage)] = storage, _as_tensor(storage).to("cpu", copy=True)

    def note_generator(self, generator: torch.Generator) -> None:
        """Remember a generator's state."""
        if self._is_new(generator):
            state = generator.get_state()
            self._undoings.append(lambda: generator.set_state(state))

    def _note_generators(self) -> None:
        self.note_generator(torch.default_generator)
        for generator in torch.cuda.default_generators:
            self.note_generator(generator)
        python = random.getstate()
        self._undoings.append(lambda: random.setstate(python))
        if (numpy := sys.modules.get("numpy")) is not None:
            state = numpy.random.get_state()
            self._undoings.append(lambda: numpy.random.set_state(state))

    def _is_new(self, value: Any) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new

    def _note_module(self, module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling() and self._is_new(module):
            for name, tensor in (*module.named_parameters(), *module.named_buffers()):
                self.names.setdefault(id(tensor), name)
            for name, buffer in module.named_buffers(recurse=False):
                if not nn.parameter.is_lazy(buffer):
                    self._undoings.append(_assigning_back(module, name, buffer))

    def _note_optimizer(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if self._is_new(optimizer):
            self.optimizers.append(optimizer)
            self._note_object(optimizer.state, self._last_undoings)
            self._note_object(optimizer.param_groups, self._undoings)

    def _note_object(self, root: Any, undoings: list[Callable[[], object]]) -> None:
        """Remember what the containers and the plain objects under `root` hold, as those of a cache of keys do."""
        pending = [root]
        while pending:
            value = pending.pop()
            if isinstance(value, Tensor) or callable(value) or not self._is_new(value):
                continue
            if isinstance(value, (dict, list, set)):
                undoings.append(_refilling(value))
            if isinstance(value, (dict, list, tuple)):
                pending += value.values() if isinstance(value, dict) else value
            elif hasattr(value, "__dict__") and not _is_pythons_own(value):
                pending.append(vars(value))


def _is_pythons_own(value: Any) -> bool:
    """Whether it is a file, a logger, a queue or the like, whose fields are not ours to put back."""
    package = str(type(value).__module__).partition(".")[0]
    return package in sys.stdlib_module_names and not isinstance(value, types.SimpleNamespace)


def _refilling(container: Any) -> Callable[[], None]:
    def items() -> list[Any]:
        return [part for item in container.items() for part in item] if isinstance(container, dict) else list(container)

    old = items()

    def refill() -> None:
        if list(map(id, items())) != list(map(id, old)):
            container.clear()
            if isinstance(container, dict):
                for key, value in zip(old[::2], old[1::2]):
                    container[key] = value
            else:
                (container.extend if isinstance(container, list) else container.update)(old)

    return refill


def _assigning_back(module: nn.Module, name: str, buffer: Tensor) -> Callable[[], object]:
    def assign() -> None:
        if getattr(module, name, None) is not buffer:
            setattr(module, name, buffer)

    return assign


def _copying_back(tensor: Tensor) -> Callable[[], object]:
    old = tensor.detach().clone()
    return lambda: tensor.detach().copy_(old)


class _FirstSight(TorchFunctionMode):
    """Shows a snapshot each tensor that an operator takes and that no operator has made."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot = snapshot
        self._made = WeakTensorKeyDictionary()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # eager's `cond` and `flex_attention` have Dynamo trace this
            return function(*args, **kwargs)
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, Tensor) and value not in self._made and value.grad_fn is None:
                self._snapshot.note_tensor(value)
            elif isinstance(value, torch.Generator):
                self._snapshot.note_generator(value)
        if function in _BACKWARDS and not kwargs.get("create_graph") and not kwargs.get("retain_graph"):
            self._snapshot.has_run_backward = True
        result = function(*args, **kwargs)
        for value in tree_leaves(result):
            if isinstance(value, Tensor) and id(value) not in self._snapshot.tensors:
                self._made[value] = True
        return result
