"""NumPy arrays whose contents change."""

import numpy as np
import pytest
import torch
from support import strict

import thunder

STATISTICS = {"mean": np.zeros(4)}


def rewritten(obs):
    copy = obs * 2
    copy[0] = 0
    return torch.from_numpy(copy)


PROGRAMS = {
    "as it is": lambda obs: torch.as_tensor(obs, dtype=torch.float32).sin(),
    "clipped": lambda obs: torch.from_numpy(np.clip(obs, -1, 1).astype(np.float32)).tanh(),
    "normalized": lambda obs: torch.tensor((obs - obs.mean()) / (obs.std(axis=0, keepdims=True) + np.float32(1e-3))),
    "with state": lambda obs: torch.from_numpy(obs - STATISTICS["mean"]) + torch.tensor(STATISTICS["mean"] * 2),
    "joined": lambda obs: torch.from_numpy(np.concatenate([obs[:, ::-1], np.ones((obs.shape[0], 1))], -1)[None]),
    "in pieces": lambda obs: [torch.tensor(piece) for piece in np.split(obs, 2, 1)],
    "a scalar": lambda obs: (torch.ones(2, dtype=torch.int32) * obs.max(), torch.tensor(obs[0, 0]) * float(obs.min())),
    "returned": lambda obs: (obs.T + 1, obs.sum(), np.asarray(obs) is obs),
    "a branch": lambda obs: torch.ones(1) * (2 if np.isfinite(obs).all() else 3),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_new_contents_need_no_new_entry(name, monkeypatch):
    jitted, generator = strict(PROGRAMS[name], executors=()), np.random.default_rng(0)
    for _ in range(5):
        obs = generator.normal(size=(3, 4))
        monkeypatch.setitem(STATISTICS, "mean", obs[0] / 2)
        actual, expected = jitted(obs), PROGRAMS[name](obs)
        torch.testing.assert_close(actual, expected)
        assert not isinstance(actual, tuple) or list(map(type, actual)) == list(map(type, expected))
    assert thunder.cache_misses(jitted) == (2 if name in ("a scalar", "with state") else 1)


@pytest.mark.parametrize(
    "program",
    [
        rewritten,
        lambda obs: torch.ones(1) * sum(row[0] for row in obs),
        lambda obs: f"{obs.sum()} {obs[0]}",
        lambda obs: isinstance(obs.sum(), float),
    ],
)
def test_other_uses_depend_on_the_contents(program):
    jitted = strict(program, executors=())
    for value in (1.0, 2.0, 3.0):
        obs = np.full((2, 2), value)
        assert str(jitted(obs)) == str(program(obs))


def test_a_write_to_the_argument_happens_once():
    def program(obs):
        obs += 1
        return torch.tensor(obs)

    obs = np.zeros(2)
    assert thunder.jit(program)(obs).tolist() == obs.tolist() == [1, 1]


def test_numpy_sees_a_write_through_a_tensor():
    def program(obs):
        torch.from_numpy(obs).add_(1)
        return obs.sum()

    assert thunder.jit(program)(np.zeros(2)) == 2
