"""Holds `vmap`, `jvp` and their nestings under `thunder.jit` against eager's, on the entries of OpInfo.

As a script it sweeps the entries whose names contain any of its arguments, and prints what differs.
"""

import sys
import warnings

import torch
from opinfo.judge import ENTRIES, Mismatch, Verdict, callee, compare, has_arbitrary_values, run, spread
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import thunder

BATCH = 3


def of_tensors(op, sample):
    """The sample's call as a function of its tensors, and those tensors."""
    leaves, spec = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    positions = [position for position, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    tensors = [leaves[position] for position in positions]
    constants = [None if position in positions else leaf for position, leaf in enumerate(leaves)]
    function = callee(op.op)

    def call(*tensors):
        given = dict(zip(positions, tensors))
        args, kwargs = tree_unflatten([given.get(position, leaf) for position, leaf in enumerate(constants)], spec)
        return [leaf for leaf in tree_leaves(function(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]

    return call, tensors


def stacked(tensor, axis):
    """Samples that differ, and are as valid as the tensor: floats are scaled a little, and indexes are reordered."""
    if tensor.is_floating_point():
        samples = [tensor.detach() * (1 - number / 64) for number in range(BATCH)]
    else:
        samples = [tensor.flatten().roll(number).view(tensor.shape) for number in range(BATCH)]
    return torch.stack(samples, axis).requires_grad_(tensor.requires_grad)


def by_floats(call, tensors):
    """The call as a function of only the tensors that require grad, with only its floating results."""

    def partial(*variables):
        remaining = iter(variables)
        results = call(*(next(remaining) if is_variable else t for t, is_variable in tensors))
        return [result for result in results if result.is_floating_point()]

    return partial


def forms(call, tensors):
    """Each transform of the call, with its arguments."""
    everything = tuple(range(len(tensors)))
    for chosen in dict.fromkeys((everything, everything[:1], everything[1:], everything[-1:])):
        axis = 0 if chosen == everything else -1
        axes = tuple(axis if position in chosen else None for position in everything)
        yield f"vmap {axes}", torch.vmap(call, axes), [t if a is None else stacked(t, a) for t, a in zip(tensors, axes)]
    flags = [tensor.requires_grad for tensor in tensors]
    plain = [tensor.detach() for tensor in tensors]

    def split(tensors):
        variables = tuple(tensor for tensor, flag in zip(tensors, flags) if flag)
        return by_floats(call, list(zip(tensors, flags))), variables

    def forward(*tensors):
        partial, variables = split(tensors)
        return torch.func.jvp(partial, variables, tuple(1 - variable / 2 for variable in variables))

    def reverse(*tensors):
        partial, variables = split(tensors)
        results, pull_back = torch.func.vjp(partial, *variables)
        return pull_back([1 - result.detach().nan_to_num(0, 0, 0) / 2 for result in results])

    if any(flags):
        yield "jvp", forward, plain
        yield "vmap of jvp", torch.vmap(forward), [stacked(tensor, 0) for tensor in plain]
        yield "vmap of vjp", torch.vmap(reverse), [stacked(tensor, 0) for tensor in plain]


def judge(op, samples=4, **options):
    verdict = Verdict()
    if has_arbitrary_values(op) or not op.supports_dtype(torch.float64, "cpu"):
        return verdict
    wants_grad = op.supports_autograd and torch.float64 in op.supported_backward_dtypes("cpu")
    with warnings.catch_warnings(action="ignore"):
        for sample in spread(op.sample_inputs("cpu", torch.float64, requires_grad=wants_grad), samples):
            call, tensors = of_tensors(op, sample)
            if all(tensor.layout is torch.strided for tensor in tensors):
                for form, function, args in forms(call, tensors):
                    judge_call(verdict, f"{form} on {sample.summary()}"[:260], function, args, options)
    return verdict


def judge_call(verdict, label, function, args, options):
    try:
        want = run(function, args, {})
    except Exception:
        return  # eager has no such transform of it
    try:
        got = run(thunder.jit(function, fallback="error", **options), args, {})
    except Exception as error:
        verdict.refused.append(f"{' '.join(f'{type(error).__name__}: {error}'.split())[:300]} [{label}]")
        return
    verdict.compared += 1
    try:
        # A tangent or a gradient is dense, where eager may give a view of a larger one.
        has_strides = "jvp" not in label and "vjp" not in label
        for what, wanted, found in zip(("result", "arguments", "gradients"), want, got):
            compare(wanted, found, what, True, what == "result" and has_strides)
    except Mismatch as mismatch:
        verdict.wrong.append(f"{mismatch} [{label}]")


if __name__ == "__main__":
    for name, entry in ENTRIES.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            found = judge(entry)
            for problem in [f"WRONG {text}" for text in found.wrong[:2]] + [f"refused {t}" for t in found.refused[:2]]:
                print(f"{name} ({len(found.wrong)} wrong, {len(found.refused)} refused): {problem}", flush=True)
