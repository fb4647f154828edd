"""Short random programs whose sizes and numbers grow a thousandfold after they are traced, on extreme values.

Each result is held against eager's and against float64's. It may be as far from the exact one as eager's, and a few
roundings more. So an overflow is allowed where eager has one, and nowhere else.
"""

import dataclasses
import math
import warnings

import torch
import torch.nn.functional as F

import thunder

# `x` has the shape [n, 6], `w` is [6, 6], and `k` is a Python number.
FIRST = "x | x * k | x / k | x + k | k - x | x.abs() | x.clamp(-k, k) | x.flip(0) | torch.where(x > 0, x, k) | x.relu()"
SECOND = """
    y.sum(0) | y.mean(0) | y.mean() | y.var(0) | y.std(0) | y.std() | y.std(1) | y.amax(0)
    y.softmax(0) | y.log_softmax(0) | y.logsumexp(0) | y.softmax(1) | y.T @ torch.ones_like(y) / len(y) | y @ w
    y.sigmoid() | y.tanh() | F.softplus(y) | F.silu(y) | F.elu(y) | y.atan() | y.abs().log1p() | y.abs().sqrt()
    y.erf() | F.logsigmoid(y) | y.sin() | y.abs().rsqrt() | torch.logaddexp(y, y.flip(1)) | torch.hypot(y, y.flip(1))
    torch.var_mean(y.nan_to_num(0, 1, -1), 0)[1]
    y.cumsum(0)[-1] | y.argmax(0) | (y > 0).sum(0) | y.sign() * k | F.avg_pool1d(y.T, 3) | F.max_pool1d(y.T, 3)
    F.conv1d(y.T, w[..., None].expand(6, 6, 3)) | F.l1_loss(y, y.flip(0)) | y.abs().sum(0) / len(y) | y.mean(1)
"""
EXACT = "y % k | y.fmod(k) | y // k | y - k == 0 | y <= k | F.threshold(y, k, 1) | F.hardshrink(y, k) | y.floor()"
SCALES = {
    torch.float32: (1, 1e-3, 1e4, 1e-25, 1e20),
    torch.bfloat16: (1, 1e4, 1e-25, 1e20),
    torch.float16: (1, 1e-3, 30),
}


@dataclasses.dataclass(frozen=True)
class Program:
    source: str
    dtype: torch.dtype
    calls: list[tuple[int, float, float, str]]  # the length, the number, the scale and the kind of values
    seed: int
    is_exact: bool


def random_program(random):
    def pick(templates):
        return random.choice([part.strip() for line in templates.strip().splitlines() for part in line.split("|")])

    is_exact, dtype = random.random() < 0.2, random.choice([torch.float32, *SCALES])
    source = (
        f"def program(x, w, k):\n    y = {pick(FIRST)}\n    return y * 1, ({pick(EXACT if is_exact else SECOND)}) * 1"
    )
    length, number = random.randint(3, 40), random.choice((0.3, 0.9, 2, 3, 6.2831853))
    growths = [(0, 1, 1), (7, 1, 2), (0, random.choice((1, 1000, 3000)), random.choice((1, 1000)))]
    kinds = ("normal", "normal", "constant", "offset", "near the number", "infinite")
    calls = [
        (length * more + extra, number * larger, random.choice(SCALES[dtype]), random.choice(kinds))
        for extra, more, larger in growths
    ]
    return Program(source, dtype, calls, random.getrandbits(31), is_exact)


def _values(length, number, scale, kind, generator):
    x = torch.randn(length, 6, generator=generator, dtype=torch.float64)
    if kind == "infinite":
        x[0, 0], x[-1, 1] = math.inf, -math.inf
    others = {
        "constant": x[:1].expand_as(x) * scale,
        "offset": (x + 100) * scale,
        "near the number": x.round() * number,
    }
    return others.get(kind, x * scale).contiguous()


def assert_matches_eager(program):
    namespace = {"torch": torch, "F": F}
    exec(program.source, namespace)
    eager, generator = namespace["program"], torch.Generator().manual_seed(program.seed)
    jitted, w = thunder.jit(eager, fallback="error"), torch.rand(6, 6, generator=generator).to(program.dtype)
    second = eval(f"lambda y, w, k: {program.source.rpartition('y * 1, ')[2]}", namespace)
    for call in program.calls:
        x, number = _values(*call, generator).to(program.dtype), call[1]
        with warnings.catch_warnings(action="ignore"):
            (y, got), (eagers_y, want) = jitted(x, w, number), eager(x, w, number)
            torch.testing.assert_close(y, eagers_y, rtol=0, atol=0, equal_nan=True)
            assert got.dtype == want.dtype
            if program.is_exact or not want.is_floating_point():
                torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
            else:
                _assert_as_near(
                    got, want, second(y.double(), w.double(), number), second(y.double().abs(), w.double(), number)
                )


def _assert_as_near(got, want, exact, without_cancelling):
    info = torch.finfo(got.dtype)
    got, want = got.double(), want.double()
    size = torch.maximum(exact.abs(), without_cancelling.abs().nan_to_num(0, 0, 0))
    eagers_error = (want - exact).abs()
    worst = (eagers_error / size).nan_to_num(0, 0, 0).max().clamp(max=1e-2)  # its luck differs from element to element
    allowed = 2 * eagers_error.nan_to_num(0, 0, 0) + (2 * worst + max(2 * info.eps, 2e-5)) * size + 4 * info.tiny
    is_same = (got == want) | (got.isnan() & want.isnan()) | (got == exact)
    is_wrong = ~(is_same | ((got - exact).abs() <= allowed))
    assert not is_wrong.any(), f"{got[is_wrong][:3]}, for eager's {want[is_wrong][:3]} and {exact[is_wrong][:3]}"
