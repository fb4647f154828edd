"""Runs PyTorch's operators for their metadata, and computes a value only when something asks for it.

A result is a real tensor, so autograd, autocast and views work as ever, but its storage is only zeros. What a storage
should hold is kept beside it, as the operator that would give it. A write changes that record and no memory.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import torch

from thunder_core.pytree import tree_leaves, tree_map
from thunder_torch_ops import private
from thunder_torch_ops.dispatch.calls import AtenCall, Schema, has_plain_memory, tensors_in
from thunder_torch_ops.dispatch.draws import Draws, default_generator, dropout_in_steps
from thunder_torch_ops.dispatch.overlay import Geometry, Overlay
from thunder_torch_ops.dispatch.trials import Argument, Fresh, Outcome, Trials, outcome_of
from thunder_torch_ops.dispatch.zeros import Zeros

__all__ = ["LazyMemory"]

_SPARE_BYTES = 16 << 20  # of values that nothing holds any more, and that are kept in case they are asked for again
_SMALL_BYTES = 1 << 16

_ALLOCATING = ("empty", "empty_strided", "empty_like", "new_empty")
_OF_METADATA = ("_fused_sdp_choice", "is_same_size", "is_pinned", "_has_same_storage_numel", "record_stream")


@attrs.define(eq=False, weakref_slot=True)
class _Contents:
    """What a storage holds at one moment: the outcome of a step, or else the bytes of a real storage."""

    step: _Step | None = None
    original: torch.UntypedStorage | None = None


@attrs.frozen(eq=False)
class _Operand:
    contents: _Contents
    geometry: Geometry


@attrs.define(eq=False)
class _Step:
    """A call that has not been run. What it gives is held weakly, so that the steps form no cycle."""

    number: int
    call: AtenCall  # on operands
    operands: list[_Operand]
    draw: int | None
    results: dict[int, weakref.ref[_Contents]] = attrs.Factory(dict)  # by position among the leaves of its result
    writes: dict[_Contents, weakref.ref[_Contents]] = attrs.Factory(dict)  # by what they were before


@attrs.define(eq=False)
class _Memory:
    storage: weakref.ref[torch.UntypedStorage]
    contents: _Contents


class LazyMemory:
    """The values of one tracing. `held` gives the tensors that the program can still name.

    `draws` are those that the call has made already, in an attempt that could not go on.
    """

    def __init__(self, held: Callable[[], Iterable[torch.Tensor]], draws: Draws) -> None:
        self._held = held
        self._zeros = Zeros()
        self._trials = Trials(self._zeros)
        self._memories: dict[int, _Memory] = {}
        self._steps = 0
        self._values: dict[_Contents, Overlay] = {}
        self._value_bytes = 0
        self._value_limit = _SPARE_BYTES
        self._random_steps: list[_Step] = []
        self._forks: dict[int, tuple[torch.Generator, torch.Generator]] = {}
        self._draws = draws.continued(self._fork_for)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with private.AtenWatcher(self._handle):
            return function(*args, **kwargs)

    def value_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy that really holds the tensor's elements, for code that reads memory without an operator."""
        with private.AtenWatcher(lambda *call: self._run_now(AtenCall.of(*call), is_lazy=False)):
            copy: torch.Tensor = torch.ops.aten.clone.default(tensor)
        return copy

    def deferred(
        self, function: Callable[..., Any], tensors: Sequence[torch.Tensor], results: Sequence[tuple[Geometry, Any]]
    ) -> list[torch.Tensor]:
        """Stand-ins for the list that `function(*tensors)` gives, whose layouts and devices are known."""
        schema = Schema("deferred", ("tensors",), (), has_results=True, is_view=False, is_custom=True, is_seeded=False)
        call = AtenCall(lambda tensors: function(*tensors), schema, {"tensors": list(tensors)})
        outcome = Outcome([Fresh(geometry, device) for geometry, device in results], {})
        stand_ins: list[torch.Tensor] = self._stand_ins(call, self._step(call), outcome)
        return stand_ins

    def _handle(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call = AtenCall.of(operator, args, kwargs)
        schema = call.schema
        if schema.is_view or schema.name in _OF_METADATA or call.device.type == "meta":
            return operator(*args, **kwargs)
        if schema.name == "native_dropout":
            return self.run(dropout_in_steps, *args, **kwargs)
        if schema.is_custom or not all(map(has_plain_memory, call.tensors)):
            return self._run_now(call, is_lazy=False)
        if not schema.has_results and not schema.written:
            return None  # an assertion, which is the compiled program's to make
        outcome = None if _depends_on_data(call) else self._trials.outcome(call)
        if outcome is None:
            return self._run_now(call, is_lazy=True)
        if outcome.only_makes_views:
            return operator(*args, **kwargs)
        is_small = isinstance(outcome.result, Fresh) and outcome.result.geometry.nbytes <= _SMALL_BYTES
        if is_small and schema.name in _ALLOCATING:  # PyTorch's own code may fill it through a pointer
            return operator(*args, **kwargs)
        return self._stand_ins(call, self._step(call), outcome)

    def _step(self, call: AtenCall) -> _Step:
        operands: dict[int, _Operand] = {}
        originals: dict[int, _Contents] = {}

        def operand(tensor: torch.Tensor) -> Any:
            if not has_plain_memory(tensor):
                return tensor
            memory = private.storage_identity(tensor)
            if memory in self._memories:
                contents = self._memories[memory].contents
            else:
                contents = originals.setdefault(memory, _Contents(original=tensor.untyped_storage()))
            return operands.setdefault(id(tensor), _Operand(contents, Geometry.of(tensor)))

        self._steps += 1
        step = _Step(self._steps, call.map(operand), list(operands.values()), None)
        if call.is_random:
            step.draw = len(self._random_steps)
            self._random_steps.append(step)
        after: dict[_Contents, _Contents] = {}
        for tensor in filter(has_plain_memory, call.written):
            before = operands[id(tensor)].contents
            step.writes[before] = weakref.ref(after.setdefault(before, _Contents(step)))
            self._set_contents(tensor, after[before])
        return step

    def _set_contents(self, tensor: torch.Tensor, contents: _Contents) -> None:
        memories = self._memories
        memory = private.storage_identity(tensor)

        def forget(_: Any) -> None:
            memories.pop(memory, None)

        if memory in memories:
            memories[memory].contents = contents
        else:
            memories[memory] = _Memory(weakref.ref(tensor.untyped_storage(), forget), contents)

    def _stand_ins(self, call: AtenCall, step: _Step, outcome: Outcome) -> Any:
        tensors = call.tensors
        for position, geometry in outcome.resized.items():
            tensor = tensors[position]
            contents = self._memories[private.storage_identity(tensor)].contents
            storage = tensor.untyped_storage()
            if geometry.nbytes > storage.nbytes():
                storage = self._zeros.storage(geometry.nbytes, tensor.device)
            tensor.set_(storage, geometry.offset, geometry.shape, geometry.strides)
            self._set_contents(tensor, contents)
        positions = iter(range(len(tree_leaves(outcome.result))))

        def stand_in(leaf: Any) -> Any:
            position = next(positions)
            if not isinstance(leaf, Fresh):
                return tensors[leaf.position] if isinstance(leaf, Argument) else leaf
            tensor = leaf.geometry.on(self._zeros.storage(leaf.geometry.nbytes, leaf.device))
            contents = _Contents(step)
            step.results[position] = weakref.ref(contents)
            self._set_contents(tensor, contents)
            return tensor

        return tree_map(stand_in, outcome.result)

    def _run_now(self, call: AtenCall, is_lazy: bool) -> Any:
        """For a call whose results depend on values. With `is_lazy` they can be dropped, and computed again."""
        written = [(tensor, self._memories.get(private.storage_identity(tensor))) for tensor in _plain(call.written)]
        before = [(tensor, memory and memory.contents) for tensor, memory in written]
        step = self._step(call)
        try:
            self._compute_operands(step)
            real, result = self._execute(step)
        except BaseException:
            for tensor, contents in before:
                self._set_contents(tensor, contents or _Contents(original=tensor.untyped_storage()))
            if step.draw is not None:
                del self._random_steps[step.draw :]
            raise
        if not (is_lazy and all(map(has_plain_memory, tensors_in(result)))):
            for tensor, _ in written:
                contents = self._memories[private.storage_identity(tensor)].contents
                if contents in self._values:  # what is called once must not be called again
                    contents.step, contents.original = None, self._drop(contents).completed()
            originals = {id(stand_in): tensor for stand_in, tensor in zip(real.tensors, call.tensors)}
            return tree_map(lambda leaf: originals.get(id(leaf), leaf), result)
        stand_ins = self._stand_ins(call, step, outcome_of(real, list(map(Geometry.of, call.tensors)), result))
        self._keep_results(step, result)
        return stand_ins

    def _compute_operands(self, last: _Step) -> None:
        steps: dict[_Step, None] = {}
        pending = [last]
        next_draw = len(self._draws)
        while pending:
            step = pending.pop()
            if step not in steps:
                steps[step] = None
                missing = (operand.contents for operand in step.operands if operand.contents not in self._values)
                pending += (contents.step for contents in missing if contents.step is not None)
                if step.draw is not None and step.draw > next_draw:  # a generator gives its numbers in order
                    pending += self._random_steps[next_draw : step.draw]
                    next_draw = step.draw
        ordered = sorted(steps, key=lambda step: step.number)
        last_use = {operand.contents: step.number for step in ordered for operand in step.operands}
        for step in ordered:
            if self._value_bytes > self._value_limit:
                self._free(last_use, step.number)
            if step is not last:
                self._keep_results(step, self._execute(step)[1])

    def _execute(self, step: _Step) -> tuple[AtenCall, Any]:
        """Run a step whose operands have their values. A write takes over the memory of what it overwrites."""
        named = step.call.arguments
        written = [leaf for name in step.call.written_names for leaf in tree_leaves(named.get(name))]
        overwritten = {operand.contents for operand in written if isinstance(operand, _Operand)}
        memory = {each: self._memory_of(each, each in overwritten) for each in {o.contents for o in step.operands}}
        for contents in step.writes.keys() & self._values.keys():
            self._drop(contents)
        tensors = {operand: operand.geometry.on(memory[operand.contents].storage) for operand in step.operands}
        call = step.call.map(tensors.__getitem__, _Operand)
        indexed = [operand for operand in step.operands if call.selection(tensors[operand])]
        for operand in sorted(step.operands, key=indexed.__contains__):  # an index is needed to apply it
            memory[operand.contents].fetch(operand.geometry, call.selection(tensors[operand]))
        if step.draw is None:
            result = call.run()
        else:
            result = self._draws.make(call) if step.draw == len(self._draws) else self._draws.repeat(step.draw, call)
        for before, reference in step.writes.items():
            self._keep(reference(), memory[before])
        return call, result

    def _memory_of(self, contents: _Contents, is_written: bool) -> Overlay:
        if contents.original is None:
            return self._values[contents]
        return Overlay(contents.original, is_own=not is_written)

    def _keep_results(self, step: _Step, result: Any) -> None:
        leaves = tree_leaves(result)
        for position, reference in step.results.items():
            self._keep(reference(), Overlay(leaves[position].untyped_storage(), is_own=True))

    def _keep(self, contents: _Contents | None, value: Overlay) -> None:
        if contents is not None and contents not in self._values:
            self._values[contents] = value
            self._value_bytes += value.storage.nbytes()

    def _drop(self, contents: _Contents) -> Overlay:
        value = self._values.pop(contents)
        self._value_bytes -= value.storage.nbytes()
        return value

    def _free(self, last_use: dict[_Contents, int], now: int) -> None:
        """Drop the values that the program cannot name, and that no step needs from `now` on."""
        memories = (self._memories.get(private.storage_identity(tensor)) for tensor in self._held())
        held = {memory.contents for memory in memories if memory is not None}
        for contents in [each for each in self._values if each not in held and last_use.get(each, 0) < now]:
            self._drop(contents)
        self._value_limit = self._value_bytes + _SPARE_BYTES

    def _fork_for(self, call: AtenCall) -> torch.Generator | None:
        """A copy of the generator that a call names, so that tracing sees the numbers that the call is going to."""
        generator = call.arguments.get("generator") or default_generator(call.device)
        if generator is None:
            return torch.Generator(call.device)
        key = private.generator_identity(generator)
        if key not in self._forks:
            self._forks[key] = generator, generator.clone_state()
        return self._forks[key][1]


def _plain(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return list(filter(has_plain_memory, tensors))


def _depends_on_data(call: AtenCall) -> bool:
    """Whether the sizes of its results do."""
    if call.schema.name == "index":
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(call.arguments["indices"]))
    tags = call.operator.tags
    return (
        torch.Tag.dynamic_output_shape in tags
        or torch.Tag.data_dependent_output in tags
        or call.schema.name == "_pack_padded_sequence"
    )
