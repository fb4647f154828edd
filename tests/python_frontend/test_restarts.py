"""A call that starts again sets no generator back, and sees the numbers that it has drawn."""

import math
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from support import strict

import thunder


def in_threads(work, count=3):
    threads = [threading.Thread(target=work) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def seeded(function, *calls):
    torch.manual_seed(0)
    random.seed(0)
    return [function(*call) for call in calls], torch.rand(()), random.random()


def test_branches_on_random_numbers_take_eagers_stream():
    def program(x):
        for _ in range(2):
            x = F.dropout(x, 0.5) + torch.randn_like(x)
            x = x * 2 if torch.rand(()) < 0.5 else x - 1
        return x

    calls = [(torch.ones(5),)] * 20
    torch.testing.assert_close(seeded(strict(program), *calls), seeded(program, *calls))


def test_python_draws_only_what_its_branch_draws():
    def program(x):
        if random.random() < 0.5:
            x = x + random.randint(0, 9)
        return random.choice([torch.sin, torch.cos])(x) * random.uniform(1, 2)

    calls = [(torch.ones(2),)] * 20
    torch.testing.assert_close(seeded(strict(program), *calls), seeded(program, *calls))


def test_a_handler_sees_the_draws_before_the_error():
    def program(x, index):
        order = [1, 2, 3]
        random.shuffle(order)
        x = x * random.random() + order[0] + torch.rand(3)
        try:
            return x[index]
        except IndexError:
            return x[:1] * random.random()

    calls = [(torch.ones(3), torch.tensor([index])) for index in (0, 7, 1, 7)]
    torch.testing.assert_close(seeded(thunder.jit(program, executors=()), *calls), seeded(program, *calls))


def test_what_others_draw_during_a_call_is_not_drawn_again():
    drawn = []

    @torch.library.custom_op("restarts::meanwhile", mutates_args=())
    def meanwhile(x: torch.Tensor) -> torch.Tensor:
        drawn.extend([torch.rand((), dtype=torch.float64).item(), random.random()])
        return x.clone()

    meanwhile.register_fake(torch.empty_like)

    @strict
    def program(x, flag):
        noise = random.random()
        y = meanwhile(x + torch.rand(3) + noise)
        return (y if flag else -y), noise

    for flag in (True, False) * 4:
        drawn.append(program(torch.ones(3), torch.tensor(flag))[1])
    assert len(set(drawn)) == len(drawn) > 24


def test_threads_get_numbers_of_their_own():
    jitted, drawn = strict(lambda x: (random.random(), (x @ x).sum())), []
    in_threads(lambda: drawn.extend([jitted(torch.ones(200, 200))[0] for _ in range(30)]))
    assert len(set(drawn)) == 90


@pytest.mark.parametrize("body", ["tensor", "writes", "reads"])
def test_a_lock_that_matters_is_held(body):
    lock, total, pair, log = threading.Lock(), torch.zeros(2), {"a": 1, "b": 2}, []

    def program(x):
        with lock:
            if body == "tensor":
                total.add_(x)
            elif body == "writes":
                log.append("entry")
            else:
                return pair["a"] + pair["b"]

    with pytest.raises(thunder.FallbackError, match="under a lock"):
        strict(program)(torch.ones(2))


def test_thread_local_state_is_each_threads_own():
    class Request(threading.local):
        scale = 1.0

    model = torch.nn.Sequential(*(torch.nn.Tanh() for _ in range(30)))
    model.request = Request()
    jitted, results = strict(lambda x: model(x).sign() * model.request.scale), []

    def serve(scale):
        model.request.scale = scale
        results.extend(jitted(torch.ones(())).item() for _ in range(3))

    serve(1.0)
    in_threads(lambda: serve(5.0), 1)
    assert results == [1] * 3 + [5] * 3


@pytest.mark.parametrize("values", [(1.0, 0.0, float("nan"), -1.0), (0.0, 1.0), (float("nan"), 1.0), (-1.0, 1.0)])
def test_an_error_of_pythons_arithmetic_is_not_dropped_with_its_result(values):
    def program(x):
        for attempt, function in enumerate([int, lambda t: 1 / t.item(), lambda t: math.sqrt(t.item())]):
            try:
                function(x)
            except (ValueError, ZeroDivisionError):
                return attempt
        return None

    jitted = thunder.jit(program)
    assert [jitted(torch.tensor(value)) for value in values] == [program(torch.tensor(value)) for value in values]
