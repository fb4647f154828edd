"""The quantized weights of torchao."""

import pytest
import torch
from conformance.cases_models import llama, text_batch
from conformance.judging import assert_like_eager, strict
from torch import nn

import thunder

quantization = pytest.importorskip("torchao.quantization")


def packed_int4():
    return pytest.importorskip("torchao.prototype.quantization.int4").PrototypeInt4WeightOnlyConfig(group_size=32)


CONFIGS = {
    "int8": quantization.Int8WeightOnlyConfig,
    "int8 with activations": quantization.Int8DynamicActivationInt8WeightConfig,
    "int4": lambda: quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32)),
    "packed int4": packed_int4,
    "float8": quantization.Float8WeightOnlyConfig,
}


@pytest.mark.parametrize("name", CONFIGS)
def test_inference_with_any_number_of_tokens(name):
    layer = nn.Sequential(nn.Linear(64, 32))
    quantization.quantize_(layer, CONFIGS[name]())
    assert type(layer[0].weight) is not nn.Parameter
    jitted = strict(layer, executors=())
    with torch.inference_mode():
        for tokens in (3, 4, 5):
            x = torch.randn(2, tokens, 64)
            torch.testing.assert_close(jitted(x), layer(x))
    assert thunder.cache_misses(jitted) == 2


def test_a_missing_derivative_raises_in_backward():
    layer = nn.Sequential(nn.Linear(64, 32))
    quantization.quantize_(layer, packed_int4())
    out = strict(layer)(torch.randn(2, 64, requires_grad=True))
    with pytest.raises(RuntimeError, match="derivative for aten::_weight_int4pack_mm_for_cpu is not implemented"):
        out.sum().backward()


def test_training_adapters():
    peft = pytest.importorskip("peft")

    def case(compile):
        model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"))

        def is_frozen_layer(module, path):
            return type(module) is nn.Linear and "lora" not in path

        quantization.quantize_(model, quantization.Int8WeightOnlyConfig(), is_frozen_layer)
        loss = compile(model)(**text_batch(2, 5, labels=True)).loss
        loss.backward()
        return loss, [p.grad for p in model.parameters()]

    assert_like_eager(case)
