"""Every grpcurl command in the docs runs as it is printed, but for its ports and paths."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support import models
from tests.support.conda import program
from tests.support.stack import start_stack
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def commands(page):
    """Each line that starts a grpcurl command, with the lines that continue it."""
    text = page.read_text().replace("\\\n", " ")
    return re.findall(r"^[ \t]*(?:\$ )?(grpcurl +-.*)$", text, re.MULTILINE)


def run(stack, command):
    model = models.micro_model()
    swaps = {
        "127.0.0.1:7400": stack.pool_manager.address,
        "127.0.0.1:7401": stack.dispatcher.address,
        "127.0.0.1:7402": stack.agent.address,
        "/models/base": model,
        "/checkpoints/step-1": models.adapter(model, 1),
        "/checkpoints/step-2": models.adapter(model, 2),
    }
    assert set(re.findall(r" (\S+:\d+) ", command)) <= swaps.keys(), "not an address of this stack"
    swapped = re.sub("|".join(map(re.escape, swaps)), lambda m: str(swaps[m[0]]), command)
    env = {"PATH": f"{program('grpcurl').parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-o", "pipefail", "-c", swapped],
        env=env,
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert done.returncode == 0, f"{command}\n{done.stderr}"
    return done.stdout


@pytest.mark.parametrize("page", [p for p in PAGES if commands(p)], ids=lambda page: page.name)
def test_a_pages_commands_work_in_their_order(page, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    with start_stack(tmp_path, node="gpu-3") as stack:
        wait_until(stack.client().list_nodes)
        for command in commands(page):
            output = run(stack, command)
            assert '"error"' not in output, f"{command}\n{output}"
            if command.endswith("SamplingService/Sample"):
                asked = json.loads(re.search(r"-d '(.*?)'", command)[1])
                sequences = json.loads(output)["result"]["sequences"]
                assert len(sequences) == asked.get("n", 1)
                assert all(len(each["token_ids"]) == len(each["logprobs"]) for each in sequences)


def test_no_command_is_missed():
    for page in PAGES:
        assert len(commands(page)) == len(re.findall(r"grpcurl +-", page.read_text())), page
    create, sample = commands(ROOT / "docs/api.md")
    assert "Qwen/Qwen3-8B" in create and '"n":2' in sample and sample.endswith("/Sample")
