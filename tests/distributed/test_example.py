import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/train_gpt_distributed.py"


def losses(ranks, steps, checkpoint):
    launch = ["--nproc-per-node", ranks, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = [EXAMPLE, "--steps", steps, "--checkpoint", checkpoint]
    command = [sys.executable, "-m", "torch.distributed.run", *map(str, launch + script)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=200)
    assert run.returncode == 0, run.stderr
    return {int(words[1]): float(words[3]) for words in map(str.split, run.stdout.splitlines()) if words[0] == "step"}


@pytest.mark.sweep
def test_the_example_resumes_on_more_ranks_as_if_it_had_not_stopped(tmp_path):
    unbroken = losses(1, 21, tmp_path / "unbroken")
    first, second = losses(2, 11, tmp_path / "resumed"), losses(3, 21, tmp_path / "resumed")
    assert list(second) == [20]
    assert first | second == pytest.approx(unbroken, abs=2e-4)
    assert unbroken[20] < unbroken[0] - 1
