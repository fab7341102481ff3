"""The ways of installing, each into an environment of its own. They need the package index."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.command import run

CHECKOUT = Path(__file__).parents[2]
UV = (sys.executable, "-m", "uv", "--quiet")

pytestmark = pytest.mark.install


def wheel(folder):
    subprocess.run([*UV, "build", "--out-dir", folder, CHECKOUT], check=True)  # by way of the sdist
    [built] = folder.glob("*.whl")
    return built


def repository(folder):
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, repository])
def test_an_installed_command_works_outside_the_checkout(source, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    programs = tmp_path / "venv" / "bin"
    install = [sys.executable, "-m", "pip", "--python", programs / "python", "install", "--quiet"]
    subprocess.run([*install, "--no-compile", source(tmp_path)], check=True)

    demo = run("demo", "--seconds", "2", cwd=tmp_path, command=[programs / "llmflow-gateway"])

    assert (demo.returncode, demo.stderr) == (0, "")
    assert "curl " in demo.stdout


def test_the_plugins_wheel_installs_with_nothing_else(tmp_path):
    subprocess.run([*UV, "build", "--out-dir", tmp_path, CHECKOUT / "vllm-plugin"], check=True)
    [built] = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    python = tmp_path / "venv" / "bin" / "python"
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "--no-index", built], check=True
    )
    script = (
        "from importlib.metadata import distributions; from llmflow_vllm import Scheduler\n"
        "for each in distributions():\n"
        "    print(each.name, *((point.group, point.load().__name__) for point in each.entry_points))"
    )

    found = subprocess.check_output([python, "-I", "-c", script], text=True)

    assert found == "llmflow-vllm ('console_scripts', 'main') ('vllm.general_plugins', 'install')\n"


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_every_dependency_has_a_wheel(machine):
    platform = ["--python-platform", f"{machine}-manylinux_2_28", "--only-binary", ":all:"]
    pins = ["--constraints", CHECKOUT / "requirements-dev.txt"]

    resolved = subprocess.run(
        [*UV, "pip", "compile", CHECKOUT / "pyproject.toml", *platform, *pins],
        capture_output=True,
        text=True,
    )

    assert resolved.returncode == 0, resolved.stderr
