"""Random tensor programs in the situations that people put them in: threads, hooks, copies and errors halfway."""

import copy
import dataclasses
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from trust import tensor_programs
from trust.tensor_judge import assert_call_matches

import thunder

# Each goes before a random step. `{a}` is an earlier value, and `index` is valid on some calls only.
HALFWAY = (
    "torch.ones(3)[index]",
    "torch.ones(3, 2).index_select(0, index[None]).sum()",
    "if index > 2: raise KeyError('halfway')",
    "assert index < 3",
    "torch.tensor([6]) // (index - 7)",
    "1 / (int(index) - 7)",
    "try: {a} = {a} + torch.zeros(3, dtype={a}.dtype)[index]\n    except IndexError: {a} = {a}.clone()",
)
HOOKS = (
    "if {a}.requires_grad: {a}.register_hook(lambda grad: None if grad is None else grad * 2)",
    "if {a}.requires_grad: {a}.register_hook(lambda grad: None if grad is None else -grad)",
    "{a} = Doubled.apply({a})",
)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return grad * 2


@dataclasses.dataclass(frozen=True)
class Situation:
    kind: str
    program: tensor_programs.Program
    indices: list[int]  # for each call

    def __str__(self):
        return f"{self.kind}, with the indices {self.indices}\n{self.program}"


def random_situation(random):
    program, kind = tensor_programs.random_program(random), random.choice(list(JUDGES))
    header, *lines = program.source.split("\n    ")
    if kind in ("errors", "hooks inside"):
        place = random.randrange(len(lines))
        names = ["x0", *(line.partition(" = ")[0] for line in lines[:place] if line.partition(" = ")[0].isalnum())]
        step = random.choice(HALFWAY if kind == "errors" else HOOKS)
        if "register_hook" in step and len(names) <= place:  # PyTorch crashes on a hook for a view of what was written
            step = "{a} = {a}.clone()\n    " + step
        lines.insert(place, step.format(a=random.choice(names)))
    source = "\n    ".join([header.replace("(", "(index, ", 1), *lines])
    indices = [random.choice((0, 2, 7)) if kind == "errors" else 0 for _ in program.calls]
    return Situation(kind, dataclasses.replace(program, source=source), indices)


def assert_matches_eager(situation):
    program = situation.program
    eager, compiled = (program.function(Doubled=Doubled) for _ in range(2))
    with warnings.catch_warnings(action="ignore"):
        JUDGES[situation.kind](situation, eager, compiled)


def _compare(situation, number, eager, compiled, scale=1):
    program, index = situation.program, torch.tensor(situation.indices[number])
    gradient_rounding = None if ".data" in program.source else scale * program.gradient_roundings[number]
    functions = (lambda *inputs, f=f: f(index, *inputs) for f in (compiled, eager))
    assert_call_matches(*functions, program.calls[number], program.roundings[number], gradient_rounding)


def _in_turn(situation, eager, compiled):
    jitted = thunder.jit(compiled, cache=situation.program.cache)
    for number in range(len(situation.indices)):
        _compare(situation, number, eager, jitted, scale=2)


def _in_threads(situation, eager, compiled):
    jitted = thunder.jit(compiled, cache=situation.program.cache)
    with ThreadPoolExecutor(3) as threads:
        list(
            threads.map(lambda number: _compare(situation, number, eager, jitted), [*range(len(situation.indices))] * 2)
        )


def _with_hooks_outside(situation, eager, compiled):
    def hooked(function):
        def call(index, *inputs):
            for tensor in inputs if index >= 0 else ():
                if tensor.requires_grad:
                    tensor.register_hook(lambda grad: None if grad is None else grad * 2)
            return function(index, *inputs)

        return call

    jitted = thunder.jit(compiled, cache=situation.program.cache)
    _compare(situation, 0, eager, jitted)
    for number in range(len(situation.indices)):
        _compare(situation, number, hooked(eager), hooked(jitted), scale=8)


class Holder(torch.nn.Module):
    """It counts its calls in a buffer, and returns the count too."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, index, *inputs):
        self.calls += 1
        return *self.function(index, *inputs), self.calls * 1


def _with_copies(situation, eager, compiled):
    pairs = [(Holder(eager), thunder.jit(Holder(compiled), cache=situation.program.cache))]
    for number in range(len(situation.indices)):
        for pair in pairs:
            _compare(situation, number, *pair)
        pairs.insert(0, copy.deepcopy(pairs[0]))


JUDGES = {
    "errors": _in_turn,
    "hooks inside": _in_turn,
    "hooks outside": _with_hooks_outside,
    "threads": _in_threads,
    "copies": _with_copies,
}
