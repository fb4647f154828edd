"""`ThunderModule`, and the modules and optimizers of PyTorch itself."""

import copy
import inspect
import pickle

import pytest
import torch
from conformance.judging import assert_like_eager, compiles_like_eager, strict
from torch import nn

import thunder


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


def test_it_is_the_same_module():
    model = mlp()
    f = thunder.jit(model)
    f.note, f[2].bias = "hello", None
    assert isinstance(f, thunder.ThunderModule) and isinstance(f, nn.Sequential)
    assert (model.note, len(f), type(f[:1]), f.eval()) == ("hello", 3, nn.Sequential, f)
    assert list(f.state_dict()) == list(model.state_dict()) and not model.training
    assert inspect.signature(f.forward) == inspect.signature(model.forward)


def test_methods_and_forward_run_compiled():
    class Model(nn.Linear):
        def predict(self, x):
            return self(x).argmax()

    f, g = strict(Model(3, 2)), strict(Model(3, 2))
    f.predict(torch.ones(3)), g.forward(torch.ones(3))
    assert thunder.last_traces(f) and thunder.last_traces(g)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copies_keep_their_options(duplicate):
    f, x = strict(mlp(), executors=["torch"]), torch.ones(3)
    twin = duplicate(f)
    torch.testing.assert_close(twin(x), f(x))
    assert thunder.compile_data(twin).fallback == "error" and twin[0].weight is not f[0].weight


def test_in_place():
    model, x = mlp(), torch.ones(3)
    expected = model(x)
    assert strict(model, inplace=True) is model
    torch.testing.assert_close(model(x), expected)
    assert type(model) is nn.Sequential and thunder.cache_misses(model) == 1


def test_nested_jit_is_inlined():
    inner, activation, x = strict(mlp()), strict(lambda x: x.relu()), torch.ones(3)
    outer = strict(lambda x: activation(inner(x)))
    torch.testing.assert_close(outer(x), inner._model(x).relu())
    assert thunder.compile_stats(inner).calls == thunder.compile_stats(activation).calls == 0


@compiles_like_eager
def test_jit_as_a_decorator_with_options_inside_a_jitted_function(compile):
    def outer(x):
        @thunder.jit(cache="constant values")
        def inner(x):
            return x.sin()

        return inner(x) + 1

    return compile(outer)(torch.ones(3))


@compiles_like_eager
def test_a_forward_that_is_wrapped_afterwards(compile):
    f = compile(mlp())
    forward = f.forward
    f.forward = lambda x: forward(x) * 2
    return f(torch.ones(3))


MODULES = {
    "gru": lambda: nn.GRU(4, 3, batch_first=True),
    "lstm": lambda: nn.LSTM(4, 3, 2, proj_size=2),
    "batch norm": lambda: nn.BatchNorm1d(5, momentum=None),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)),
    "encoder layer": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True),
}


@pytest.mark.parametrize("name", MODULES)
def test_modules_of_torch(name):
    def case(compile):
        model = MODULES[name]()
        f = compile(model)
        outputs = [f(torch.randn(rows, 5, 4)) for rows in (2, 3)]
        (outputs[1][0] * torch.randn(outputs[1][0].shape)).sum().backward()
        with torch.no_grad():
            return outputs, [p.grad for p in model.parameters()], model.state_dict(), f.eval()(torch.randn(2, 5, 4))

    assert_like_eager(case)


@compiles_like_eager
def test_transformer_with_padding(compile):
    model = nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, batch_first=True).eval()
    source, padding = torch.randn(2, 4, 8), torch.tensor([[False] * 4, [False, False, True, True]])
    causal = nn.Transformer.generate_square_subsequent_mask(3)
    with torch.no_grad():
        encoded = compile(model.encoder)(source, src_key_padding_mask=padding)
        return encoded, compile(model)(source, torch.randn(2, 3, 8), tgt_mask=causal, src_key_padding_mask=padding)


OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, nesterov=True),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.1),
    "adam foreach": lambda parameters: torch.optim.Adam(parameters, 0.1, foreach=True),
    "rmsprop": lambda parameters: torch.optim.RMSprop(parameters, 0.1),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_whole_training_step(name):
    steps = []

    def case(compile):
        model = mlp()
        optimizer = OPTIMIZERS[name](model.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

        steps.append(compile(step))
        for _ in range(6):
            steps[-1](torch.randn(4, 3))
            schedule.step()
        return model.state_dict()

    assert_like_eager(case)
    assert thunder.cache_misses(steps[-1]) <= 3
