"""A fusion executor: it turns each region of pointwise primitives into one function of NumPy calls.

The core finds the regions, so an executor only says which primitives it knows, and compiles a list of them.
It is off until it is enabled, because it is no faster than PyTorch.
"""

from collections.abc import Callable
from typing import Any

import torch

from thunder_core import BoundSymbol, Decline, Executor, FusionExecutor, Proxy, Region, TensorProxy, hookimpl

UFUNCS = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "neg": "negative",
    "exp": "exp",
    "sin": "sin",
    "cos": "cos",
}


class NumpyFuser(FusionExecutor):
    def can_fuse(self, line: BoundSymbol) -> bool | Decline:
        if not line.sym.is_prim or str(line.sym.id).removeprefix("prims.") not in UFUNCS:
            return Decline(f"it has no ufunc for {line.sym.name}")
        if line.output.dtype not in (torch.float32, torch.float64) or line.output.device.type != "cpu":
            return Decline("it takes float32 and float64 on the CPU")
        return all(isinstance(arg, (TensorProxy, float)) for arg in line.args) or Decline("a number is symbolic")

    def compile_region(self, region: Region) -> Callable[..., Any]:
        import numpy  # only when a program uses it

        def fusion(*inputs: Any) -> tuple[torch.Tensor, ...]:
            values = {
                proxy.name: value.detach().numpy()
                for proxy, value in zip(region.inputs, inputs)
                if isinstance(proxy, TensorProxy)
            }
            for line in region.primitives:
                operands = (values[arg.name] if isinstance(arg, Proxy) else arg for arg in line.args)
                values[line.output.name] = getattr(numpy, UFUNCS[line.sym.name])(*operands)
            return tuple(torch.as_tensor(values[output.name]) for output in region.outputs)

        fusion.source = "\n".join(map(repr, region.primitives))  # what `thunder.explain` shows as its code
        return fusion


@hookimpl
def thunder_executors() -> list[Executor]:
    return [NumpyFuser("numpyfuser", version="1.0", default=False)]
