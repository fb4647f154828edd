"""A compiled region: a few lines of generated Python around an nvFuser definition."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from thunder_core import Region, Size, TensorProxy, tensors_among
from thunder_core.ir.sizes import example, known_at_least
from thunder_core.pipeline.handover import Handover
from thunder_nvfuser import definition, private
from thunder_nvfuser.boundary import Boundary, Output
from thunder_nvfuser.program import SYMBOLIC, Program
from thunder_torch_ops.attention.layouts import with_strides

_MAX_REMEMBERED_CALLS = 256

# The layers of a model share their definitions, and so their kernels.
_definitions: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


class Runner:
    """Runs a program with the definition for its inputs' layout. It gives `None` if nvFuser cannot."""

    def __init__(self, program: Program, device: torch.device, options: dict[str, list[str]], handover: Handover):
        self.program, self.text = program, str(program)
        self._device = device
        self._options = options
        self._handover = handover
        self._tensors = [position for position, each in enumerate(program.inputs) if each.shape is not None]
        self._symbolic = [position for position in self._tensors if SYMBOLIC in (program.inputs[position].shape or ())]
        self._by_layout: dict[Hashable, Any] = {}
        self._by_call: dict[Hashable, Any] = {}
        self._has_failed = False

    def definition_for(self, tensors: Iterable[tuple[Sequence[int], Sequence[int]]]) -> Any:
        """The definition for inputs with these shapes and strides."""
        layouts = tuple(definition.layout_of(*tensor) for tensor in tensors)
        if layouts not in self._by_layout:
            key = self.text, layouts, repr(self._options)  # nvFuser's own cache of kernels ignores the options
            self._by_layout[layouts] = _definitions.get(key) or definition.define(self.program, layouts)
            _definitions[key] = self._by_layout[layouts]
        return self._by_layout[layouts]

    def __call__(self, inputs: list[Any]) -> Any:
        # A kernel sees only memory: not that a view is negated, nor the zeros without any that autograd can hand out.
        if self._has_failed or any(inputs[i].is_neg() or not inputs[i].data_ptr() for i in self._tensors):
            return None
        key = *[inputs[i].stride() for i in self._tensors], *[inputs[i].shape for i in self._symbolic]
        try:
            if (found := self._by_call.get(key)) is None:
                if len(self._by_call) >= _MAX_REMEMBERED_CALLS:
                    self._by_call.clear()
                tensors = ((inputs[i].shape, inputs[i].stride()) for i in self._tensors)
                found = self._by_call[key] = self.definition_for(tensors)
            return found.execute(inputs, device=self._device, **self._options)
        except Exception as error:  # nvFuser schedules and compiles when it first sees real tensors
            if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
                raise
            self._handover.report(error)
            self._has_failed = True
            return None


def make_fusion(
    region: Region, boundary: Boundary, options: dict[str, list[str]], handover: Handover
) -> Callable[..., Any]:
    """Make the function that runs a region.

    It has its text in `source`, and the `FusionDefinition` for the traced layout in `definition`.
    """
    runner = Runner(boundary.program, region.device, options, handover)
    proxies = {tensor.name: tensor for tensor in tensors_among(region.inputs)}
    traced = (proxies[each.expression] for each in boundary.program.inputs if each.shape is not None)
    expected = runner.definition_for((list(map(example, t.shape)), list(map(example, t.strides))) for t in traced)
    python = _write_launch(region, boundary)
    namespace: dict[str, Any] = {
        "_run": runner,
        "_handover": handover,
        "_with_strides": with_strides,
        "_unshared": _unshared,
        "_assert": private.assert_on_device,
        "_mark_written": torch.autograd.graph.increment_version,
    }
    exec(compile(python, f"<{region.name}>", "exec"), namespace)
    fusion = namespace.pop("_fusion")
    fusion.source, fusion.definition, fusion.program = f"{python}\n\n\n{runner.text}\n", expected, boundary.program
    return fusion


def _write_launch(region: Region, boundary: Boundary) -> str:
    """The source of that function. Its own names start with an underscore, which no proxy's does."""
    program = boundary.program
    outputs = (*boundary.results, *boundary.staged)
    parameters = ", ".join(proxy.name for proxy in region.inputs)
    give_up = f"    return _handover.function({parameters})"
    lines = []
    # A definition treats sizes 0 and 1 unlike all others.
    if small := _sizes_that_may_be_small(region):
        lines += [f"if {' or '.join(f'{size} < 2' for size in small)}:", give_up]
    lines += [f"if (_outputs := _run([{', '.join(each.expression for each in program.inputs)}])) is None:", give_up]
    if program.outputs:
        lines.append(f"{''.join(f'_{position}, ' for position in range(len(program.outputs)))}= _outputs")
    for position in range(len(outputs), len(program.outputs)):
        lines.append(f"_assert(_{position}, 'index out of range')")
    lines += [f"_{i} = _unshared(_{i}, {_sharers(outputs, i)})" for i, out in enumerate(outputs) if _may_share(out)]
    for position, output in enumerate(boundary.staged, len(boundary.results)):
        lines.append(f"{_destination(region, output.proxy)}.copy_(_{position})")
    if boundary.stored:
        lines.append(f"_mark_written([{', '.join(boundary.stored)}])")
    results = (f"_with_strides(_{i}, {output.proxy.strides})," for i, output in enumerate(boundary.results))
    lines.append(f"return ({' '.join(results)})")
    return "\n    ".join([f"def _fusion({parameters}):", *lines])


def _sizes_that_may_be_small(region: Region) -> list[str]:
    tensors = tensors_among(p for line in region.primitives for p in (*line.flat_proxy_args, *line.flat_proxy_outs))
    sizes = (size for tensor in tensors for size in tensor.shape if isinstance(size, Size))
    return list(dict.fromkeys(size.text for size in sizes if not known_at_least(size, 2)))


def _may_share(output: Output) -> bool:
    return output.may_view is not None


def _sharers(outputs: Sequence[Output], position: int) -> str:
    holder = outputs[position].may_view
    others = [f"_{other}" for other in range(position) if outputs[other].may_view == holder]
    return ", ".join([holder if isinstance(holder, str) else f"_{holder}", *others])


def _destination(region: Region, view: TensorProxy) -> str:
    inputs = [tensor for tensor in tensors_among(region.inputs) if tensor.storage is view.storage]
    if any(tensor.name == view.name for tensor in inputs):
        return view.name
    base = inputs[0]
    offset = f"{base.name}.storage_offset() + {view.offset - base.offset}"
    return f"{base.name}.as_strided({view.shape}, {view.strides}, {offset})"


def _unshared(tensor: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy if it shares memory with another. nvFuser may return a view where the program copies."""
    address = tensor.untyped_storage().data_ptr()
    return tensor.clone() if any(other.untyped_storage().data_ptr() == address for other in others) else tensor
