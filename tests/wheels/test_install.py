"""Installs the built wheels into a new environment, as a stranger would, and uses them away from the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.wheels

ROOT = Path(__file__).parents[2]
VERSION = tomllib.loads((ROOT / "thunder_core/pyproject.toml").read_text())["project"]["version"]
WHO_RUNS = """
import torch, thunder
def program(x):
    return torch.nn.functional.softplus(x).sin() + 1
x = torch.randn(64, requires_grad=True)
jitted = thunder.jit(program, fallback="error")
torch.testing.assert_close(torch.autograd.grad(jitted(x).sum(), x), torch.autograd.grad(program(x).sum(), x))
print(*dict.fromkeys(operation.executor for operation in thunder.explain(jitted).forward))
"""


class Environment:
    def __init__(self, folder, wheelhouse):
        self.folder, self.wheelhouse = folder, wheelhouse
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
        # PyTorch, pip and pytest are borrowed. None of our packages is installed where they come from.
        (packages,) = (folder / "venv").glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def run(self, program, *arguments, check=True, **variables):
        command = [self.folder / "venv/bin" / program, *map(str, arguments)]
        result = subprocess.run(command, cwd=self.folder, env=os.environ | variables, capture_output=True, text=True)
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    def pip(self, *arguments):
        self.run("python", "-m", "pip", *arguments)

    def install(self, *names):
        self.pip("install", "--no-build-isolation", "--find-links", self.wheelhouse, *names)

    def who_runs(self, config="", **variables):
        (self.folder / "thunder.toml").write_text(config)
        return self.run("python", "-c", WHO_RUNS, **variables).stdout.split()


@pytest.fixture(scope="module")
def wheelhouse(request):
    return Path(request.config.getoption("--wheelhouse")).resolve()


@pytest.fixture(scope="module")
def environment(tmp_path_factory, wheelhouse):
    found = Environment(tmp_path_factory.mktemp("stranger"), wheelhouse)
    found.install(f"thunder-core[default]=={VERSION}", *sorted((ROOT / "examples/plugins").iterdir()))
    return found


def test_wheels_carry_types_and_a_licence(wheelhouse):
    wheels = list(wheelhouse.glob("*.whl"))
    assert len(wheels) == 1 + len(list(ROOT.glob("plugins/*/pyproject.toml")))
    for wheel in wheels:
        assert {"py.typed", "LICENSE"} <= {Path(name).name for name in zipfile.ZipFile(wheel).namelist()}


def test_the_core_and_one_executor_make_a_compiler_that_names_what_it_lacks(tmp_path, wheelhouse):
    environment = Environment(tmp_path, wheelhouse)
    environment.install(f"thunder-core=={VERSION}", f"thunder-nvfuser=={VERSION}")
    assert environment.who_runs() == ["torch"]
    environment.pip("uninstall", "-y", "thunder-nvfuser")
    assert environment.who_runs() == ["torch"]
    environment.pip("uninstall", "-y", "thunder-passes")
    assert "needs the package thunder-passes" in environment.run("python", "-c", WHO_RUNS, check=False).stderr


def test_the_example_plugins_are_discovered(environment):
    found = json.loads(environment.run("thunder", "plugins", "--json").stdout)
    assert {"softplus", "numpyfuser", "int8"} <= {row["plugin"] for row in found["plugins"] if not row["problem"]}
    enabled = {row["executor"]: row["enabled"] for row in found["executors"]}
    assert enabled["softplus"] and enabled["cpu"] and not enabled["numpyfuser"]


def test_the_operator_executor_is_outranked_and_disabled(environment):
    assert environment.who_runs() == ["softplus", "cpu"]
    assert environment.who_runs("[priority]\nsoftplus = 100") == ["softplus", "cpu"]  # its grad rule still asks for it
    assert environment.who_runs('disable = ["softplus"]') == ["cpu"]
    inference = WHO_RUNS.replace(", requires_grad=True", "").replace("torch.testing.assert_close(", "jitted(x) # ")
    (environment.folder / "thunder.toml").write_text("[priority]\nsoftplus = 100")
    assert environment.run("python", "-c", inference).stdout.split() == ["cpu"]


def test_the_fusion_executor_is_enabled_outranked_and_disabled(environment):
    enabled = 'enable = ["numpyfuser"]\n'
    assert environment.who_runs(enabled) == ["softplus", "numpyfuser"]
    assert environment.who_runs(enabled + "[priority]\nnumpyfuser = 100") == ["softplus", "cpu"]
    assert environment.who_runs(enabled, THUNDER_DISABLE="numpyfuser") == ["softplus", "cpu"]


def test_the_transform_is_turned_on_and_off_by_configuration(environment):
    program = """
import torch, thunder
model, x = torch.nn.Linear(64, 64).requires_grad_(False), torch.randn(4, 64)
jitted = thunder.jit(model, fallback="error")
for _ in range(2):
    torch.testing.assert_close(jitted(x), model(x), rtol=0, atol=0.05)
    model.weight.neg_()
print("quantize(" in thunder.last_traces(jitted)[-1].python())
"""
    for value in ("true", "false"):
        (environment.folder / "thunder.toml").write_text(f"[options]\nint8_weights = {value}")
        assert environment.run("python", "-c", program).stdout.strip().lower() == value


def test_a_new_plugin_installs_and_passes_its_test(environment):
    (environment.folder / "thunder.toml").write_text("")
    environment.run("thunder", "new-plugin", "my-kernels")
    environment.install("./my-kernels")
    environment.run("python", "-m", "pytest", "-q", "my-kernels")
    assert '"executor": "my_kernels"' in environment.run("thunder", "plugins", "--json").stdout


def test_the_readme_command_works_from_a_git_url(tmp_path, wheelhouse):
    environment = Environment(tmp_path, wheelhouse)
    environment.pip("install", "hatchling")
    environment.install(f"git+{ROOT.as_uri()}")
    assert environment.run("thunder", "demo").stdout.count("matches eager") == 2
