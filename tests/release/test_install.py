"""What a user gets who installs the package and works outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import models

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
UV = ROOT / ".cache/uv/bin/uv"


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder, requirement, *flags):
    links = ["--find-links", links] if (links := os.environ.get("PIP_FIND_LINKS")) else []
    run(UV, "venv", "--python", sys.executable, "env", cwd=folder)
    run(UV, "pip", "install", "--python", "env/bin/python", *links, *flags, requirement, cwd=folder)
    return folder / "env/bin"


def test_the_demo_runs_from_a_wheel_with_the_local_extra(tmp_path):
    run(UV, "build", "--wheel", "--out-dir", tmp_path, cwd=ROOT)
    [wheel] = tmp_path.glob("*.whl")
    locked = ROOT / ".cache/locked.txt"
    programs = install(tmp_path, f"{wheel}[local]", "--constraints", locked)
    output = run(programs / "rollpool", "demo", "--model", models.tiny_model(), cwd=tmp_path)
    assert "tokens/s" in output or "tokens per second" in output


@pytest.mark.matrix
def test_the_demo_runs_from_a_git_url_with_the_local_extra(tmp_path):
    locked = ROOT / ".cache/locked.txt"
    programs = install(tmp_path, f"rollpool[local] @ git+file://{ROOT}", "--constraints", locked)
    output = run(programs / "rollpool", "demo", "--model", models.tiny_model(), cwd=tmp_path)
    assert "tokens/s" in output or "tokens per second" in output


def test_a_git_url_without_extras_gives_the_client_and_the_services_and_no_torch(tmp_path):
    programs = install(tmp_path, f"rollpool @ git+file://{ROOT}")
    check = (
        "import importlib.util as u; from rollpool import AsyncClient, Client, RollpoolError; "
        "print(u.find_spec('torch'), u.find_spec('transformers'))"
    )
    assert run(programs / "python", "-c", check, cwd=tmp_path) == "None None\n"
    for service in ("pool-manager", "dispatcher", "agent"):
        assert "--listen" in run(programs / "rollpool", service, "--help", cwd=tmp_path)
