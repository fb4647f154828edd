import importlib
import json
import runpy
from pathlib import Path

import pytest

from thunder.cli import main
from thunder_core import store

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def as_json(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_demo(capsys):
    assert main(["demo"]) == 0
    text = capsys.readouterr().out
    assert "cpu_fusion_0" in text and text.count("matches eager") == 2 and "Training step" in text


@pytest.mark.hub
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"])
def test_demo_of_a_pretrained_model(name, capsys):
    assert main(["demo", "--model", name]) == 0
    assert "layer_norm" in capsys.readouterr().out.partition(" operators in ")[2]


def test_plugins_and_config_say_which_setting_decides(capsys, monkeypatch):
    Path("thunder.toml").write_text("[priority]\ncpu = 900")
    monkeypatch.setenv("THUNDER_DISABLE", "cpu")
    first = as_json(capsys, "plugins")["executors"][0]
    assert (first["executor"], first["priority"], first["why"]) == ("cpu", 900, "disabled by THUNDER_DISABLE")
    settings = {row["setting"]: Path(row["from"]).name for row in as_json(capsys, "config")["settings"]}
    assert settings == {"enable.cpu": "THUNDER_DISABLE", "priority.cpu": "thunder.toml"}
    assert main(["plugins"]) == 0 and "thunder-cpu" in capsys.readouterr().out
    Path("thunder.toml").write_text("priorty = 1")
    assert main(["config"]) == 2 and "'priority'" in capsys.readouterr().err


def test_clearing_the_cache_removes_only_kernels(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("THUNDER_CACHE_DIR", str(tmp_path))
    store.write("cpu", store.key_of("a kernel"), b"12345")
    (tmp_path / "thesis.tex").write_text("mine")
    assert as_json(capsys, "cache", "info")["cache"] == [{"directory": str(tmp_path), "files": 1, "bytes": 37}]
    as_json(capsys, "cache", "clear")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["thesis.tex"]


def test_bench(capsys):
    Path("work.py").write_text("import torch\ndef job():\n    return torch.nn.LayerNorm(8), (torch.randn(4, 8),)")
    eager, compiled = as_json(capsys, "bench", "work.py:job")["times"]
    assert (eager["runner"], compiled["runner"]) == ("eager", "thunder") and compiled["relative error"] < 1e-5
    for target, message in (("work.py:other", "no function 'other'"), ("work", "FILE:FUNCTION")):
        assert main(["bench", target]) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["../escape", "9lives", "cpu", "a b", 'x"y', "taken"])
def test_new_plugin_refuses_a_bad_name(name, tmp_path):
    (tmp_path / "taken").mkdir()
    assert main(["new-plugin", name]) == 2
    assert [path.name for path in tmp_path.rglob("*")] == ["taken"]


def test_the_gpt_example_learns_as_eager_does():
    eager, compiled = runpy.run_path(str(EXAMPLES / "train_gpt.py"))["main"](30)
    assert compiled == pytest.approx(eager, rel=1e-3)
    assert eager[-1] < 0.8 * eager[0]


@pytest.mark.hub
def test_the_fine_tuning_example_follows_eager(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    eager, compiled = importlib.import_module("finetune_distilgpt2").main(steps=3, batch=1)
    assert compiled.losses == pytest.approx(eager.losses, rel=1e-3)


@pytest.mark.hub
def test_the_chat_example_answers_as_eager_does(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    eager, compiled = importlib.import_module("chat_quantized").main(["What do bees eat?"], most_tokens=6)
    assert compiled.answers == eager.answers
