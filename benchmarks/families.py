"""Families of programs that grow with `n`. Each is a function of `compile` and `n` that returns a step."""

from __future__ import annotations

import itertools

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 64


def data(*shape, requires_grad=False):
    return torch.randn(shape, requires_grad=requires_grad)


def inference(function, *arguments):
    return torch.no_grad()(lambda: function(*arguments))


def training(function, *arguments):
    def step():
        result = function(*arguments)
        (sum(each.sum() for each in result) if isinstance(result, list) else result.sum()).backward()

    return step


def family_chain(compile, n):
    def program(x):
        for _ in range(n):
            x = (x * 1.01).tanh()
        return x

    return training(compile(program), data(4096, requires_grad=True))


def family_stencil(compile, n):
    def program(u):
        for _ in range(n):
            u = 0.5 * u + 0.25 * (u.roll(1) + u.roll(-1))
        return u

    return inference(compile(program), data(4096))


def family_shrinking_stencil(compile, n):
    def program(u):
        for _ in range(n):
            u = (u[1:] + u[:-1]) / 2
        return u

    return training(compile(program), data(4096, requires_grad=True))


def _scan(x):
    out, state = torch.zeros_like(x), torch.zeros_like(x[0])
    for t in range(len(x)):
        out[t] = state = 0.9 * state + x[t]
    return out


def family_rows_filled(compile, n):
    return inference(compile(_scan), data(n, 1024))


def family_rows_filled_with_gradients(compile, n):
    return training(compile(_scan), data(n, 1024, requires_grad=True))


def family_rows_read_back(compile, n):
    def program(x):
        table = x.clone()
        for t in range(1, n):
            table[t] = torch.maximum(table[t - 1].roll(1), table[t - 1]) + table[t]
        return table

    return inference(compile(program), data(n, 1024))


def family_rows_of_an_argument(compile, n):
    def program(cache, x):
        for t in range(n):
            cache[t] = x = (x + cache[t]).sin()

    return inference(compile(program), data(n, 1024), data(1024))


def family_recurrent_cell(compile, n):
    def program(x, weight):
        state, states = torch.zeros_like(x[:, 0]), []
        for t in range(n):
            state = (x[:, t] + state @ weight).tanh()
            states.append(state)
        return torch.stack(states, 1)

    return training(compile(program), data(8, n, WIDTH, requires_grad=True), data(WIDTH, WIDTH, requires_grad=True))


def family_growing_concatenation(compile, n):
    def program(x):
        seen = x
        for _ in range(n):
            seen = torch.cat([seen, seen[-1:].sin()])
        return seen

    return inference(compile(program), data(1, WIDTH))


def family_states_returned(compile, n):
    def program(x):
        return list(itertools.accumulate(range(n), lambda state, _: (state * 1.01).tanh(), initial=x))

    return training(compile(program), data(4096, requires_grad=True))


def family_residual_layers(compile, n):
    layers = [nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1)) for _ in range(n)]

    def program(x):
        for layer in layers:
            x = x + layer(x)
        return x

    return training(compile(program), data(256, WIDTH))


def family_checkpoints(compile, n):
    layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU()) for _ in range(n)]

    def program(x):
        for layer in layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return x

    return training(compile(program), data(256, WIDTH, requires_grad=True))


def family_loss_in_chunks(compile, n):
    def program(hidden, weight, labels):
        chunks = zip(hidden.split(256), labels.split(256))
        return sum(F.cross_entropy(rows @ weight.T, targets, reduction="sum") for rows, targets in chunks)

    hidden, weight = data(256 * n, 16, requires_grad=True), data(512, 16, requires_grad=True)
    return training(compile(program), hidden, weight, torch.randint(512, (256 * n,)))


def family_sum_of_many(compile, n):
    terms = [data(1024, requires_grad=True) for _ in range(n)]
    return training(compile(lambda terms: sum(term.square().mean() for term in terms)), terms)


def family_many_readers(compile, n):
    return training(compile(lambda x: torch.cat([(x * k).sin() for k in range(n)])), data(1024, requires_grad=True))


def family_views_of_views(compile, n):
    def program(x):
        view = x
        for _ in range(n):
            view = view[1:].T
            view[0] += 1
        return x * 2

    return inference(compile(program), data(512, 512))


def family_optimizer(compile, n):
    weights = [nn.Parameter(data(WIDTH, WIDTH)) for _ in range(n)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.AdamW(weights)
    optimizer.step()
    return compile(optimizer.step)


def family_checks_on_data(compile, n):
    def program(x):
        for _ in range(n):
            x = x.sin() + 1
            if x.isnan().any():
                raise ValueError("not a number")
        return x

    return inference(compile(program), data(1024))


FAMILIES = {name.removeprefix("family_"): value for name, value in dict(vars()).items() if name.startswith("family_")}
