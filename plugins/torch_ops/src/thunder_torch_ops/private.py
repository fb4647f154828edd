"""Every use of PyTorch's private API in this package."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = [
    "ATTENTION_GETTERS",
    "ATTENTION_SETTERS",
    "AtenWatcher",
    "are_transforms_active",
    "attention_order",
    "close_transforms",
    "enable_attention_kernels",
    "enabled_attention_kernels",
    "is_batched",
    "is_tracked",
    "is_wrapper",
    "is_zero",
    "outside_transforms",
    "qualified_name",
    "set_attention_order",
    "storage_identity",
]  # fmt: skip

TensorBase = torch._C.TensorBase

choose_attention_kernel = torch._fused_sdp_choice
_ATTENTION_KERNELS = ("math", "flash", "mem_efficient", "cudnn", "overrideable")  # by their values in `SDPBackend`
ATTENTION_GETTERS = [getattr(torch._C, f"_get_{name}_sdp_enabled") for name in _ATTENTION_KERNELS]
ATTENTION_SETTERS = [getattr(torch._C, f"_set_sdp_use_{name}") for name in _ATTENTION_KERNELS]


def enabled_attention_kernels() -> bytes:
    return bytes([kernel for kernel, is_enabled in enumerate(ATTENTION_GETTERS) if is_enabled()])


def enable_attention_kernels(kernels: bytes) -> None:
    for kernel, enable in enumerate(ATTENTION_SETTERS):
        enable(kernel in kernels)


def attention_order() -> bytes:
    return bytes(torch._C._get_sdp_priority_order())


def set_attention_order(kernels: bytes) -> None:
    torch._C._set_sdp_priority_order(list(kernels))


class AtenWatcher(TorchDispatchMode):
    """Passes each ATen call through `handler(operator, args, kwargs)`, after composite operators have been opened."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first call imports Dynamo, which takes seconds

    # The inherited pair also sets flags that all threads share, which only Dynamo reads.
    def __enter__(self) -> AtenWatcher:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *exception: Any) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_composite(operator):  # autograd opens it, except in inference mode
            with self:
                return operator._op_dk(_COMPOSITE, *args, **(kwargs or {}))
        return self.handler(operator, args, kwargs or {})


_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_BACKENDS = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


@functools.cache
def _is_composite(operator: Any) -> bool:
    if not torch._C._dispatch_has_kernel(operator.name()):
        return False
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return has_kernel(_COMPOSITE) and not any(map(has_kernel, _BACKENDS))


def base_name(operator: Any) -> str:
    """The name of an operator, without its namespace and its overload."""
    return str(operator._schema.name).rpartition("::")[2]


def overloads_of(operator: Any) -> list[Any]:
    packet = operator.overloadpacket
    return [getattr(packet, name) for name in packet.overloads()]


def parameter_types(operator: Any) -> dict[str, str]:
    return {argument.name: str(argument.type) for argument in operator._schema.arguments}


def has_results(operator: Any) -> bool:
    return bool(operator._schema.returns)


def written_arguments(operator: Any) -> list[str]:
    return [arg.name for arg in operator._schema.arguments if arg.alias_info is not None and arg.alias_info.is_write]


def is_operator(function: Any) -> bool:
    """Whether this is one of `torch.ops`, or was made by `torch.library.custom_op`."""
    return isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket, torch.library.CustomOpDef))


def operator_name(function: Any) -> str:
    return f"torch.ops.{getattr(function, '_opoverload', function)}"


def qualified_name(function: Any) -> str:
    """`namespace::name` for one of `torch.ops`, with or without an overload, and nothing for any other function."""
    packet = function.overloadpacket if issubclass(type(function), torch._ops.OpOverload) else function
    return str(packet._qualified_op_name) if type(packet) is torch._ops.OpOverloadPacket else ""


def is_native_operator(function: Any) -> bool:
    if type(function) is not types.BuiltinFunctionType:
        return False
    name = getattr(function, "__name__", "")
    modules = (getattr(torch._C, module) for module in ("_VariableFunctions", "_nn", "_linalg", "_special", "_fft"))
    return name not in vars(object) and any(getattr(module, name, None) is function for module in modules)


def storage_identity(tensor: torch.Tensor) -> int:
    return int((layers_of(tensor)[-1] if is_wrapper(tensor) else tensor).untyped_storage()._cdata)


def identity_of(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def generator_identity(generator: Any) -> int:
    """The dispatcher hands out a new object for the same generator."""
    return int(generator._cdata)


def storage_without_memory(nbytes: int, device: torch.device) -> torch.UntypedStorage:
    storage: Any = torch._C._construct_storage_from_data_pointer(0, device, nbytes)
    return storage


def is_zero(tensor: torch.Tensor) -> bool:
    """Whether it is one of the tensors of zeros that autograd makes without memory."""
    return bool(tensor._is_zerotensor())


def set_lazy_signs(tensor: torch.Tensor, is_conj: bool, is_neg: bool) -> None:
    torch._C._set_conj(tensor, is_conj)
    torch._C._set_neg(tensor, is_neg)


def has_no_hooks(tensor: torch.Tensor) -> bool:
    """Whether nothing sees this tensor's gradient as it arrives."""
    return not tensor._backward_hooks and not tensor.retains_grad


def is_plain_leaf(tensor: torch.Tensor) -> bool:
    return tensor.grad_fn is None and not tensor._backward_hooks


def only_fill_grad(*tensors: torch.Tensor) -> bool:
    """Whether `backward()` does nothing with these tensors' gradients but add them to `grad`."""
    for tensor in tensors:
        if tensor.grad_fn is not None or tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            return False
    # The node that fills `grad` lives only while something holds it, and so does its dict of notes.
    notes = [node.metadata for node in _accumulators(tensors)]
    notes.append({})
    *counts, unheld = map(sys.getrefcount, notes)
    for tensor, note, count in zip(tensors, notes, counts):
        if count > unheld:
            if _HOOKS not in note:
                note[_HOOKS] = _tables_of_hooks(*_accumulators([tensor]))
            if any(note[_HOOKS]):
                return False
    return True


_HOOKS = "thunder: the tables of hooks"


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, device="cpu")


def _accumulators(leaves: Sequence[torch.Tensor]) -> list[Any]:
    with torch.enable_grad():
        joined = _Join.apply(*leaves)
    return [node for node, _ in joined.grad_fn.next_functions] if leaves else []


def _tables_of_hooks(node: Any) -> list[dict[int, Any]]:
    """Only a handle leads to them. They stay the same objects while the node lives."""
    tables = []
    for register in (node.register_prehook, node.register_hook):
        with register(_no_change) as handle:
            tables.append(handle.hooks_dict_ref())
    return tables


def _no_change(*gradients: Any) -> None:
    return None


# The steps of `torch.func`'s transforms. PyTorch names the batch axis from the other side: it adds one to hide it.
_functorch: Any = torch._C._functorch

enter_grad, exit_grad = _functorch._grad_increment_nesting, _functorch._grad_decrement_nesting
enter_jvp, exit_jvp = _functorch._jvp_increment_nesting, _functorch._jvp_decrement_nesting
enter_duals, exit_vmap = torch._C._enter_dual_level, _functorch._vmap_decrement_nesting
remove_batch_axis, add_batch_axis = _functorch._add_batch_dim, _functorch._remove_batch_dim
wrap, unwrap = _functorch._wrap_for_grad, _functorch._unwrap_for_grad
are_transforms_active = torch._C._are_functorch_transforms_active
is_wrapper = _functorch.is_functorch_wrapped_tensor


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Set the open transforms of `torch.func` aside."""
    layers = []
    try:
        while are_transforms_active():
            layers.append(_functorch.pop_dynamic_layer_stack())
        yield
    finally:
        for layer in reversed(layers):
            _functorch.push_dynamic_layer_stack(layer)


def enter_vmap(size: int, randomness: str) -> int:
    from torch._functorch.vmap import lazy_load_decompositions

    lazy_load_decompositions()
    return int(_functorch._vmap_increment_nesting(size, randomness))


def exit_duals() -> None:
    torch._C._exit_dual_level(level=0)


def close_transforms(may_have_duals: bool) -> None:
    """Leave every transform of `torch.func`, and the dual level if a trace has opened it."""
    exits = {"Vmap": exit_vmap, "Grad": exit_grad, "Jvp": exit_jvp}
    while (innermost := _functorch.peek_interpreter_stack()) is not None:
        exits[innermost.key().name]()
    if may_have_duals and torch.autograd.forward_ad._current_level < 0:  # or else it is another thread's
        with contextlib.suppress(RuntimeError):  # nothing tells whether it is open
            exit_duals()


def differentiate_by(tensor: torch.Tensor) -> torch.Tensor:
    allowed = _functorch.get_inplace_requires_grad_allowed()
    _functorch.set_inplace_requires_grad_allowed(True)
    try:
        return tensor.requires_grad_()
    finally:
        _functorch.set_inplace_requires_grad_allowed(allowed)


def make_dual(primal: torch.Tensor, tangent: torch.Tensor) -> torch.Tensor:
    from torch._decomp import decompositions_for_jvp  # noqa: F401  # some operators have no other forward rule

    return torch._make_dual(primal, tangent, 0)


def primal_of(dual: torch.Tensor) -> torch.Tensor:
    return torch._unpack_dual(dual, 0)[0]


def tangent_of(dual: torch.Tensor) -> torch.Tensor | None:
    return torch._unpack_dual(dual, 0)[1]


def layers_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """A tensor as each transform of `torch.func` sees it, from the innermost transform down to the plain tensor."""
    layers = [tensor]
    while is_wrapper(layers[-1]):
        layers.append(_functorch.get_unwrapped(layers[-1]))
    return layers


def is_batched(tensor: torch.Tensor, level: int | None = None) -> bool:
    """Whether it is one sample of the `vmap` at this level, or by default of any."""
    samples = filter(_functorch.is_batchedtensor, layers_of(tensor))
    return any(level in (None, _functorch.maybe_get_level(sample)) for sample in samples)


def is_tracked(tensor: torch.Tensor) -> bool:
    """Whether it requires grad, for autograd or for any transform of `torch.func`."""
    return tensor.requires_grad or any(layer.requires_grad for layer in layers_of(tensor))


def are_operators_watched() -> bool:
    """Whether a transform or a mode has to see each operator."""
    has_mode = torch._C._len_torch_dispatch_stack() > 0 or _has_own_mode()
    return has_mode or are_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def _has_own_mode() -> bool:
    """Whether a torch function mode is on, besides the one of a default device."""
    modes = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
    return not all(isinstance(mode, DeviceContext) for mode in modes)
