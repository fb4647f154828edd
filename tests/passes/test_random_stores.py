"""Random programs of partial writes, branches, draws and errors leave their arguments as eager does."""

import random
from unittest import mock

import pytest
import torch

import thunder
from thunder_passes import hoisting

VIEWS = ["{t}", "{t}[1]", "{t}[:, 2]", "{t}[1:3]", "{t}.T[1:]", "{t}.view(-1)[3:9]", "{t}[::2, 1:]", "{t}.data[3]"]
WRITES = [
    "{v}.copy_(y)",
    "{v}.add_(y)",
    "{v}[0] += y",
    "{v}[i] = y",
    "{v}[i] += y",
    "{v}[n] = y",
    "{v}[1:] = {v}[:-1] * 0.5",
    "{v}.index_add_(0, i, {v}[:1] * 0 + y)",
    "{v}.index_fill_(0, j, 2.0)",
    "{v}.masked_fill_({v} > y, 0.25)",
    "{v}[{v} < 0] = 0.5",
    "{v}[-1] = {w}.sum() / 9",
]
OTHERS = [
    "y = ({v}.sum() + y).sin()",
    "y = y + {v}[j].sum().cos()",
    "y = y * 0.5 if ({v}.sum() * s).sin() > 0 else y + 1",
    "y = -y if s > 0 else y + kept.sum().sin()",
    "kept = {v}.clone()",
    "y = y + (torch.rand(()) if random.random() < 0.7 else 1)",
    "log.append(y)",
    "try: y = y + {v}[j].sum().sin()\n    except IndexError: y = y - {w}.sum().sin()",
]


def random_program(source):
    def view():
        return source.choice(VIEWS).format(t=source.choice("ab"))

    lines = [
        source.choice(source.choice([WRITES, OTHERS])).format(v=view(), w=view()) for _ in range(source.randint(2, 7))
    ]
    body = "\n    ".join(["y = kept = s.cos()", *lines, "return y"])
    return f"def program(a, b, i, j, n, s, log):\n    {body}"


def observe(function, seed):
    source, seen, log = random.Random(seed), [], []
    torch.manual_seed(seed)
    random.seed(seed)
    a, b = torch.randn(2, 4, 5).double()  # each call feeds the next, which magnifies rounding
    for _ in range(6):
        i, j = (torch.tensor([source.choice([0, 1, 1, 0, 1, 50])]) for _ in range(2))
        try:
            result = function(a, b, i, j, source.randrange(2), torch.tensor(source.choice([-1.0, 1.0])).double(), log)
        except (IndexError, RuntimeError) as error:
            result = torch.tensor(len(type(error).__name__))
        seen.append([result, a.clone(), b.clone(), list(log)])
    return seen, random.random()


def assert_like_eager(seed):
    text, namespace = random_program(random.Random(seed)), {"torch": torch, "random": random}
    exec(text, namespace)
    program = namespace["program"]
    jitted = thunder.jit(program, executors=None if seed % 2 else ())
    with mock.patch.object(hoisting, "LARGE_BYTES", 0 if seed % 4 == 1 else hoisting.LARGE_BYTES):
        actual, expected = observe(jitted, seed), observe(program, seed)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, msg=lambda error: f"{seed}\n{text}\n{error}")
    for fallback in thunder.compile_stats(jitted).fallbacks:  # nothing else may send a call to Python
        assert "raised" in fallback.reason or "catches an error" in fallback.reason or "large" in fallback.reason, text


@pytest.mark.parametrize("seed", range(30))
def test_a_few(seed):
    assert_like_eager(seed)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(30, 2000))
def test_many(seed):
    assert_like_eager(seed)
