"""The random numbers of one call, kept so that the call can start again without setting a generator back."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from thunder_core.pytree import tree_map
from thunder_torch_ops import private
from thunder_torch_ops.dispatch.calls import AtenCall, schema_of, tensors_in

__all__ = ["Draws", "dropout_in_steps"]

MAX_KEPT = 1 << 22
"""How many numbers of one call are kept as they were drawn. A draw beyond that is kept as a seed."""


def default_generator(device: torch.device) -> torch.Generator | None:
    if device.type == "cuda":
        return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
    return torch.default_generator if device.type == "cpu" else None


@functools.cache
def _overload_with_generator(operator: Any) -> Any:
    if "generator" in schema_of(operator).parameters:
        return operator
    wanted = private.parameter_types(operator) | {"generator": "Optional[Generator]"}
    return next((each for each in private.overloads_of(operator) if private.parameter_types(each) == wanted), None)


def drawing_from(call: AtenCall, generator: torch.Generator | None) -> AtenCall:
    """The call, changed to leave every other generator alone. Attention takes none, and goes without dropout."""
    operator = _overload_with_generator(call.operator)
    if operator is not None:
        return AtenCall(operator, schema_of(operator), call.arguments | {"generator": generator})
    return call.replace(dropout_p=0.0) if "dropout_p" in call.arguments else call


def dropout_in_steps(input: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """`native_dropout`, which takes no generator, as the draw of a mask that compiled code makes too."""
    if train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    mask = torch.empty_like(input, dtype=torch.bool).bernoulli_(1 - p)
    return input * mask * (0.0 if p == 1 else 1 / (1 - p)), mask


def _count(call: AtenCall) -> int:
    """About how many numbers a call draws."""
    size = call.arguments.get("size", [call.arguments.get("n", 1)])
    return max([math.prod(size), *(tensor.numel() for tensor in call.tensors)])


def _copied(tree: Any) -> Any:
    return tree_map(lambda leaf: leaf.clone() if isinstance(leaf, torch.Tensor) else leaf, tree)


class Draws:
    """The draws that have been made, in order. `generator_for` may put another generator in the place of each."""

    def __init__(self, generator_for: Callable[[AtenCall], torch.Generator | None] | None = None) -> None:
        self._generator_for = generator_for
        self._made: list[int | tuple[Any, list[torch.Tensor]]] = []  # a seed, or a result and what was written
        self._kinds: list[tuple[str, int]] = []
        self._kept = 0

    def __len__(self) -> int:
        return len(self._made)

    def continued(self, generator_for: Callable[[AtenCall], torch.Generator | None]) -> Draws:
        """A copy whose further draws come from other generators."""
        copy = Draws(generator_for)
        copy._made, copy._kinds = list(self._made), list(self._kinds)
        copy._kept = self._kept
        return copy

    def make(self, call: AtenCall) -> Any:
        """Run the next draw, and keep it."""
        if self._kept + _count(call) > MAX_KEPT and _overload_with_generator(call.operator) is not None:
            generator = self._generator_for(call) if self._generator_for else call.arguments.get("generator")
            seed = int(torch.randint(2**63 - 1, (), generator=generator, device=call.device))
            result = _from_seed(call, seed)
            self._made.append(seed)
        else:
            result = self._afresh(call)
            written = call.written
            is_in_place = any(result is tensor for tensor in written)
            self._made.append((None if is_in_place else _copied(result), _copied(written)))
            self._kept += _count(call)
        self._kinds.append(_kind(call))
        return result

    def _afresh(self, call: AtenCall) -> Any:
        return (drawing_from(call, self._generator_for(call)) if self._generator_for else call).run()

    def repeat(self, number: int, call: AtenCall) -> Any:
        """Give a call the outcome of an earlier draw, if that was of the same kind."""
        made = self._made[number]
        if self._kinds[number] != _kind(call):
            return self._afresh(call)
        if isinstance(made, int):
            return _from_seed(call, made)
        result, written = made
        # The call is run for a result of its own layout, which a compiled line need not share with eager.
        own = drawing_from(call, torch.Generator(call.device)).run()
        pairs = [*zip(call.written, written), *zip(tensors_in(own), tensors_in(result))]
        if not pairs:  # one of the two filled a tensor, and the other made one
            pairs = list(zip(tensors_in(own), [*tensors_in(result), *written]))
        for target, source in pairs:
            if target.numel() == source.numel():
                target.copy_(source.reshape(target.shape))
        return own


def _kind(call: AtenCall) -> tuple[str, int]:
    """The distribution and the count. A compiled line may spell a draw in another way than the program did."""
    name = call.schema.name.removesuffix("_like").rstrip("_")
    return {"rand": "uniform", "randn": "normal"}.get(name, name), _count(call)


def _from_seed(call: AtenCall, seed: int) -> Any:
    generator = torch.Generator(call.device).manual_seed(seed)
    return drawing_from(call, generator).run()
