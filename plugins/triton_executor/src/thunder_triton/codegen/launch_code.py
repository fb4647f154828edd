"""The Python that checks a fusion's arguments, allocates memory and launches the kernels."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any

from thunder_loops import Buffer, Signature
from thunder_loops.ir.extents import contiguous_strides
from thunder_loops.ir.printing import format_dtype, format_tuple
from thunder_loops.signature import Tensor
from thunder_triton.codegen.indexing import INDENT
from thunder_triton.codegen.module_code import Module
from thunder_triton.schedule.schedules import VECTOR_BYTES


def write_launch(
    signature: Signature,
    count: int,
    modules: Sequence[Module],
    written: set[Buffer],
    unaligned: Container[str],
    limits: Sequence[str],
) -> dict[str, Any]:
    """Write the pieces of a launch, which `python_of` joins.

    If one of the `limits` holds, a call is too large for it.
    """
    parameters = ", ".join(f"a{position}" for position in range(count))
    layouts = format_tuple(f"({format_tuple(t.shape)}, {format_tuple(t.strides)})" for t in signature.outputs)
    give_up = f"return unfused({layouts}, {parameters})"
    head = [f"{n.name} = {n.expression if n.is_float else f'int({n.expression})'}" for n in signature.numbers.values()]
    if signature.positive:
        head += [f"if {' or '.join(f'{size} < 1' for size in signature.positive)}:", INDENT + give_up]
    used = {buffer for module in modules for buffer in module.buffers}
    inputs = {position: tensor for position, tensor in signature.inputs.items() if tensor.buffer in used}
    shared = {buffer.storage for buffer in written}
    checks = [[position, _check(t, t.buffer.storage not in shared, give_up)] for position, t in inputs.items()]

    names = [tensor.buffer.name for tensor in inputs.values()]
    body = [f"{name}_address = {name}.data_ptr()" for name in names]
    aligned = {name: f"{name}_address" for name in names} | {name: name for m in modules for name in m.sizes}
    aligned = {name: value for name, value in aligned.items() if name not in unaligned}
    conditions = list(limits)
    if aligned:
        conditions.insert(0, f"({' | '.join(aligned.values())}) % {VECTOR_BYTES}")
    if conditions:
        values = ", ".join(f'"{name}": {value}' for name, value in aligned.items())
        body.append(f"if {' or '.join(conditions)}:")
        sizes = ", ".join(f'"{n.name}": {n.name}' for n in signature.numbers.values() if not n.is_float)
        body.append(f"{INDENT}return relaxed({{{values}}}, {{{sizes}}})({parameters})")
    body += _launches(modules, signature.outputs)
    changed = [position for position, tensor in inputs.items() if tensor.buffer in written]
    if changed:
        body.append(f"increment_version({format_tuple(f'a{position}' for position in changed)})")
    body.append(f"return {format_tuple(tensor.buffer.name for tensor in signature.outputs)}")
    return {"parameters": parameters, "head": head, "checks": checks, "body": body, "written": changed}


def python_of(launch: Mapping[str, Any], trusted: Container[int] = ()) -> str:
    """The source of the launching function. It does not check the arguments at the `trusted` positions."""
    checks = (line for position, lines in launch["checks"] if position not in trusted for line in lines)
    return f"\n{INDENT}".join([f"def fusion({launch['parameters']}):", *launch["head"], *checks, *launch["body"]])


def _check(tensor: Tensor, may_copy: bool, give_up: str) -> list[str]:
    name = tensor.buffer.name
    dtype = format_dtype(tensor.buffer.dtype)
    shape = format_tuple(tensor.shape)
    strides = format_tuple(tensor.strides)
    dense = zip(tensor.shape, tensor.strides, contiguous_strides(tensor.shape))
    is_contiguous = all(size == 1 or stride == dense_stride for size, stride, dense_stride in dense)
    faults = [
        f"{name}.shape != {shape}",
        f"not {name}.is_contiguous()" if is_contiguous else f"{name}.stride() != {strides}",
    ]
    faults += [f"{name}.dtype is not {dtype}", f"{name}.get_device() != device_index", f"is_lazy({name})"]
    return [
        f"if {' or '.join(faults)}:",
        f"{INDENT}if (fitting := fitted({name}, {shape}, {strides}, {dtype}, may_copy={may_copy})) is None:",
        INDENT * 2 + give_up,
        f"{INDENT}{name} = fitting",
    ]


def _launches(modules: Sequence[Module], outputs: Sequence[Tensor]) -> list[str]:
    """The lines that launch the modules. Each buffer is allocated before its first launch and freed after its last."""
    layouts = {tensor.buffer: (tensor.shape, tensor.strides) for tensor in outputs}
    last_use = {buffer: number for number, module in enumerate(modules) for buffer in module.buffers}

    def allocation(buffer: Buffer) -> str:
        shape, strides = layouts.get(buffer, ((buffer.size,), (1,)))
        return f"{buffer.name} = empty({format_tuple(shape)}, {format_tuple(strides)}, {format_dtype(buffer.dtype)})"

    lines = [allocation(buffer) for buffer in layouts if buffer not in last_use]
    lines += ["stream = current_stream(device_index)"]
    allocated: set[Buffer] = set()
    for number, module in enumerate(modules):
        lines += [allocation(buffer) for buffer in module.buffers if not buffer.is_input and buffer not in allocated]
        allocated.update(module.buffers)
        pointers = (f"{b.name}_address" if b.is_input else f"{b.name}.data_ptr()" for b in module.buffers)
        lines.append(
            f"launch_{number}({', '.join([module.grid, 'stream', *pointers, *module.numbers])})  # {module.name}"
        )
        dead = [buffer.name for buffer in module.buffers if buffer.is_temporary and last_use[buffer] == number]
        if dead and number + 1 < len(modules):
            lines.append(f"del {', '.join(dead)}")
    return lines
