"""`autotune=True`: times a few schedules on a fusion's first call, and keeps the winner on disk."""

from __future__ import annotations

import dataclasses
import functools
import json
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_core import FusionSpec, store
from thunder_triton.fusion import Fusion, Loader
from thunder_triton.lowering import Variant, lower
from thunder_triton.schedule.schedules import Schedule, candidate_schedules

ROUNDS = 7
LEAST_GAIN = 1.02  # over the default, so that noise decides nothing


def key_of(default: FusionSpec, variant: Variant) -> str:
    """The key under which a region's best schedule is kept on disk."""
    kernels = [(kernel.source, dict(kernel.options)) for kernel in default.kernels]
    return store.key_of("schedule", variant.device.name, kernels, default.launch["body"])


def stored_schedule(default: FusionSpec, variant: Variant) -> Schedule | None:
    """The schedule that an earlier tuning chose, if there was one."""
    data = store.read("triton", key_of(default, variant))
    stored = None if data is None else json.loads(data)
    return next((each for each in candidate_schedules(variant.device) if dataclasses.asdict(each) == stored), None)


def tuning(loader: Loader, default: Any, variant: Variant) -> Fusion:
    """Make a fusion that chooses its schedule when it first has real arguments."""
    winner: list[Fusion] = []

    def fusion(*arguments: Any) -> tuple[torch.Tensor, ...]:
        if not winner:
            if is_capturing():
                return default(*arguments)
            winner.append(_fastest(loader, default, variant, arguments))
        return winner[0](*arguments)

    vars(fusion).update(source=default.source, spec=default.spec)
    return fusion


def _fastest(loader: Loader, default: Any, variant: Variant, arguments: Sequence[Any]) -> Fusion:
    specs = dict[str, tuple[Variant, FusionSpec]]()
    for schedule in candidate_schedules(variant.device):
        spec = lower(loader.region, candidate := dataclasses.replace(variant, schedule=schedule))
        specs.setdefault(repr(spec.kernels), (candidate, spec))
    builds = [(candidate, spec, loader.executor.start_builds(spec.kernels)) for candidate, spec in specs.values()]
    fusions = [loader.load(spec, [build.result() for build in started], each) for each, spec, started in builds]
    scratch = _with_copies(arguments, default.spec.launch["written"])
    times = time_each([functools.partial(fusion, *scratch) for fusion in fusions], loader.region.device)
    best = min(range(len(fusions)), key=lambda number: times[number] * (LEAST_GAIN if number else 1))
    schedule = builds[best][0].schedule
    store.write("triton", key_of(default.spec, variant), json.dumps(dataclasses.asdict(schedule)).encode())
    return fusions[best]


def _with_copies(arguments: Sequence[Any], written: Sequence[int]) -> list[Any]:
    """The arguments, with copies of those that are written, so that the trials leave the caller's tensors alone."""
    copies = list(arguments)
    for position in written:
        tensor = arguments[position]
        copies[position] = tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
    return copies


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, during which nothing can be timed."""
    return torch.cuda.is_current_stream_capturing()


def time_each(calls: Sequence[Callable[[], Any]], device: torch.device) -> list[float]:
    """The median time on the device, with a cold cache. The calls take turns, so that a drift touches all alike."""
    with torch.cuda.device(device):
        cache = torch.empty(2 * torch.cuda.get_device_properties(device).L2_cache_size, dtype=torch.int8, device=device)
        events = [[[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in calls] for _ in range(ROUNDS)]
        for pairs in events:
            for call, (start, end) in zip(calls, pairs):
                cache.zero_()  # it also keeps the device busy while Python prepares the launch
                start.record()
                call()
                end.record()
        events[-1][-1][-1].synchronize()
    return [statistics.median(start.elapsed_time(end) for start, end in pairs) for pairs in zip(*events)]
