"""A transform: int8 weight-only quantization of linear layers, with `thunder.jit(model, int8_weights=True)`.

It applies to parameters that get no gradient. Each is rounded to int8 with a scale for each row, once, and again
after an in-place write to it. A write through `.data` is not noticed.
"""

import torch
from torch.utils.weak import WeakIdKeyDictionary

from thunder_core import (
    BoundSymbol,
    Option,
    Symbol,
    Tag,
    TensorProxy,
    Trace,
    Transform,
    get_compile_option,
    hookimpl,
    transform,
)

OPTION = Option("int8_weights", "whether linear layers use weights rounded to int8", bool)

_quantized = WeakIdKeyDictionary()


def run_quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    stamp = weight.data_ptr(), weight._version
    if _quantized.get(weight, (None,))[0] != stamp:
        scales = weight.detach().abs().amax(1).clamp(min=torch.finfo(weight.dtype).tiny) / 127
        _quantized[weight] = stamp, (weight.detach() / scales[:, None]).round().to(torch.int8), scales
    return _quantized[weight][1:]


def describe_quantize(weight: TensorProxy) -> tuple[TensorProxy, TensorProxy]:
    return TensorProxy(like=weight, dtype=torch.int8), TensorProxy(like=weight, shape=weight.shape[:1])


quantize = Symbol("quantize", describe_quantize, is_prim=True, tags={Tag.NOT_DIFFERENTIABLE}, python_impl=run_quantize)


def int8_linear(input: TensorProxy, weight: TensorProxy, bias: TensorProxy | None = None) -> TensorProxy:
    integers, scales = quantize(weight)
    product = torch.nn.functional.linear(input, integers.to(input.dtype)) * scales
    return product if bias is None else product + bias


@transform(stage="additional")
def quantize_linear_layers(trace: Trace) -> Trace:
    if not get_compile_option(OPTION.name, OPTION.description):
        return trace

    def applies(line: BoundSymbol) -> bool:
        if line.sym.id != "torch.nn.functional.linear" or len(line.args) < 2:
            return False
        weight = line.args[1]
        return weight.name in trace.parameters and not (weight.requires_grad and line.output.requires_grad)

    return trace.with_body(
        new for line in trace.body for new in (trace.rewrite(line, int8_linear) if applies(line) else [line])
    )


@hookimpl
def thunder_transforms() -> list[Transform]:
    return [quantize_linear_layers]


@hookimpl
def thunder_options() -> list[Option]:
    return [OPTION]
