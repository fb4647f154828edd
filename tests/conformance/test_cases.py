"""Every case gives eager's result, and all but those listed here do so with no fallback."""

import importlib

import pytest
from conformance.judging import assert_like_eager, falls_back_like_eager

FALL_BACK = {
    "control.data_error_caught_inside",
    "control.own_kernel_takes_raw_pointers",
    "control.round_trip_through_numpy",
    "control.tensor_subclass",
    "effects.clock",
    "effects.iterator_advances",
    "effects.numpy_random",
    "modules.backward_pre_hook_added_later",
    "modules.parameter_created_in_forward",
}

# The other models take minutes together, so they are part of the sweep.
QUICK_MODELS = {
    "models.gpt2_decode_loop_with_cache",
    "models.bert_hidden_states_and_attentions",
    "models.llama_gradient_checkpointing",
    "models.lstm_train_on_packed_sequences",
    "models.convnet_running_statistics_and_a_frozen_copy",
}


def cases(*groups, marks=()):
    for group in groups:
        for name, case in vars(importlib.import_module(f"conformance.cases_{group}")).items():
            if name.startswith("case_"):
                label = f"{group}.{name.removeprefix('case_')}"
                yield pytest.param(label, case, id=label, marks=() if label in QUICK_MODELS else marks)


CASES = list(cases("aliasing", "autograd", "control", "effects", "guards", "modules", "numerics"))
if importlib.util.find_spec("transformers"):
    CASES += [*cases("models", marks=pytest.mark.sweep), *cases("pretrained", marks=pytest.mark.hub)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("label", "case"), CASES)
def test_case(label, case):
    if label in FALL_BACK:
        falls_back_like_eager(case)()
    else:
        assert_like_eager(case)
