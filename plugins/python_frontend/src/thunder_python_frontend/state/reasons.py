"""Words the reason for a fallback: by what the user has called, and with a way to avoid it."""

from __future__ import annotations

import inspect
import re
import types
from collections.abc import Sequence

import torch

from thunder_python_frontend.files import is_library_file

_INTERNAL = re.compile(r"\btorch\._|cannot be replayed|outside of operators|attribute '_")
_PRIVATE = re.compile(r"(^|\.)[_<]")
_IMPLICIT = re.compile(r"\.__(init|new|enter|exit|call)__$")

_REMEDIES = {
    r"manual_seed|fork_rng|rng_state|initial_seed|Generator\b": "Seed before the call, or pass in a torch.Generator.",
    r"numpy\.random": "Draw the numbers with torch, or before the call.",
    r"\btime\.|datetime": "Read the clock before or after the call.",
    r"numpy\(\)|contents of a tensor": "Return the tensor and convert it after the call, or use torch's functions.",
    r"data_ptr|storage|dlpack": "Wrap the code that needs the memory in a torch.library.custom_op.",
    r"new Parameter": "Make the layer or the parameter before the call, as in __init__.",
    r"makes a class": "Define the class outside the function.",
    r"no __tensor_flatten__": "Give the class __tensor_flatten__ and __tensor_unflatten__, or pass a plain tensor.",
    r"sparse, nested or quantized": "Use a dense tensor, layout=torch.jagged, or torchao's quantization.",
    r"retain_grad": "Return the tensor, and call retain_grad() on it after the call.",
    r"backward hook": "Register the hook on a tensor, with Tensor.register_hook.",
    r"saved_tensors_hooks|save_on_cpu": "Enter that block around the call.",
    r"set_default_|set_num_|use_deterministic|set_float32_|set_detect_anomaly": "Change the setting before the call.",
    r"under a lock": "Take the lock around the call.",
    r"the data takes another path": "Compute both ways and choose with torch.where, or use torch.cond.",
    r"keeps changing|few of its calls are alike": "thunder.explain lists what changed. Pass that as a tensor.",
    r"is called under": "Make the call outside that block.",
}


def in_the_users_words(reason: str, frames: Sequence[types.FrameType]) -> str:
    """Name the public function of PyTorch's in which tracing has stopped. `frames` are innermost first."""
    public = None
    for frame in frames if _INTERNAL.search(reason) else ():
        if not is_library_file(frame.f_code.co_filename):
            break
        public = _public_name(frame) or public
    return reason if public is None else f"{public} cannot be replayed"


def _public_name(frame: types.FrameType) -> str | None:
    module, name = frame.f_globals.get("__name__", ""), _IMPLICIT.sub("", frame.f_code.co_qualname)
    if module.partition(".")[0] != "torch" or _PRIVATE.search(name) or name.endswith(".forward"):
        return None
    top = name.partition(".")[0]
    if top in vars(torch) and inspect.unwrap(vars(torch)[top]) is inspect.unwrap(frame.f_globals.get(top, frame)):
        return f"torch.{name}()"
    return f"{name}()" if _PRIVATE.search(module) or "." in name else f"{module}.{name}()"


def remedy_for(reason: str) -> str | None:
    """Say how to avoid a fallback, where there is more to say than to move the line."""
    return next((remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, reason)), None)
