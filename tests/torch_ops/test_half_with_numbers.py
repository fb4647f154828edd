"""A 16-bit tensor beside a Python number. Some operators round the number first, and results jump if we do not."""

import pytest
import torch
import torch.nn.functional as F

import thunder
from thunder_core.testing import claimed_lines

OPERATORS = {
    "add": lambda x, n: x + n,
    "radd": lambda x, n: n + x,
    "sub": lambda x, n: x - n,
    "rsub": lambda x, n: n - x,
    "alpha": lambda x, n: torch.sub(x, torch.ones_like(x), alpha=n),
    "both": lambda x, n: torch.sub(x, n, alpha=3),
    "add_": lambda x, n: (x * 1).sub_(n),
    "mul": lambda x, n: x * n,
    "div": lambda x, n: x / n,
    "rdiv": lambda x, n: n / x,
    "mod": lambda x, n: x % n,
    "rmod": lambda x, n: n % x.detach(),
    "fmod": torch.fmod,
    "floordiv": lambda x, n: x.detach() // n,
    "rfloordiv": lambda x, n: n // x.detach(),
    "trunc": lambda x, n: torch.div(x, n, rounding_mode="trunc"),
    "floor": lambda x, n: torch.div(x, n, rounding_mode="floor"),
    "pow": lambda x, n: x.abs() ** n,
    "rpow": lambda x, n: abs(n) ** x,
    "eq": torch.eq,
    "lt": torch.lt,
    "ge": torch.ge,
    "copysign": torch.copysign,
    "clamp": lambda x, n: x.clamp(-abs(n), abs(n)),
    "clamp_min": torch.clamp_min,
    "clamp_max": torch.clamp_max,
    "hardtanh": lambda x, n: F.hardtanh(x, -abs(n), abs(n)),
    "threshold": lambda x, n: F.threshold(x, n, 7.3),
    "softshrink": lambda x, n: F.softshrink(x, abs(n)),
    "hardshrink": lambda x, n: F.hardshrink(x, abs(n)),
    "softplus": lambda x, n: F.softplus(x, 1, min(n, 80)),  # past 88, the gradient overflows in eager
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "where": lambda x, n: torch.where(x > 0, x, n) - x,
    "masked_fill": lambda x, n: x.masked_fill(x < 0, n) == x,
    "full_like": lambda x, n: torch.full_like(x, n) - x,
    "pad": lambda x, n: F.pad(x, (1, 1), value=n) - n,
    "addcmul": lambda x, n: torch.addcmul(x, *[torch.ones_like(x)] * 2, value=-n),
    "addcdiv": lambda x, n: torch.addcdiv(x, *[torch.ones_like(x)] * 2, value=-n),
    "lerp": lambda x, n: torch.lerp(x, torch.zeros_like(x), n),
    "nan_to_num": lambda x, n: (x / 0 * 0).nan_to_num(n) - x,
    "isclose": lambda x, n: torch.isclose(x, torch.zeros_like(x), 0, abs(n)),
    "smooth_l1": lambda x, n: F.smooth_l1_loss(x, torch.zeros_like(x), reduction="none", beta=abs(n)),
    "huber": lambda x, n: F.huber_loss(x, torch.zeros_like(x), reduction="none", delta=abs(n)),
    "logit": lambda x, n: torch.logit(x, abs(n) % 0.45),
    "scalar tensor": lambda x, n: (x - torch.tensor(n, dtype=torch.float64)) + x % torch.tensor(n),
    "scalar tensor times": lambda x, n: x * torch.tensor(n) - x / torch.tensor(1 / n, dtype=torch.float64),
}
NUMBERS = (0.3, 0.9, -6.2831853, 100.1)


def around(number, dtype):
    """The neighbours of the number, of its negative and of a few multiples, and others to fill whole vectors."""
    centres = torch.tensor([number * factor for factor in (1, -1, 3, -3, 17, 1 / 3, 1 / 7, 31)]).to(dtype)
    near = (centres.view(torch.int16)[:, None] + torch.arange(-4, 4, dtype=torch.int16)).view(dtype)
    return torch.cat([near.flatten(), (torch.randn(192) * 20).to(dtype)])


def observed(function, x, number):
    x = x.clone().requires_grad_()
    result = function(x, number)
    return [result, *(torch.autograd.grad(result.sum(), x) if result.requires_grad else ())]


@pytest.mark.parametrize("cache", ["constant values", "symbolic values"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", OPERATORS)
def test_results_and_gradients_are_within_a_rounding(name, dtype, cache):
    def program(x, number):
        return OPERATORS[name](x, number) * 1

    jitted, info = thunder.jit(program, fallback="error", cache=cache), torch.finfo(dtype)
    for number in NUMBERS:
        x = around(number, dtype)
        got, want = observed(jitted, x, number), observed(program, x, number)
        torch.testing.assert_close(got, want, rtol=2 * info.eps, atol=info.tiny, equal_nan=True)
        assert claimed_lines(jitted, "cpu")
