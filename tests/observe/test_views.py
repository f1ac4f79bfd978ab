"""`rollpool top` on a terminal and `rollpool timeline`, against real services."""

import os
import pty
import select
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.support import models, workload
from tests.support.stack import start_stack
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

NAME = "[red]<b>&job"


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    with start_stack(tmp_path_factory.mktemp("stack"), engine_args=["--max-num-seqs=4"]) as stack:
        stack.job = workload.create_job(stack.client(), NAME, "full", replicas=2)
        stack.job.publish("step-1", models.checkpoint(models.micro_model(), 1))
        yield stack


@pytest.fixture
def start(busy):
    processes = []

    def start(*arguments, stdout=subprocess.PIPE):
        command = [sys.executable, "-m", "rollpool.cli", *map(str, arguments)]
        terminal = {"TERM": "xterm", "COLUMNS": "140", "LINES": "50"}
        env = {**os.environ, **terminal, "ROLLPOOL_POOL_MANAGER": busy.address}
        streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": subprocess.PIPE}
        processes.append(subprocess.Popen(command, env=env, text=True, **streams))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def finish(work):
    for future in work:
        future.cancel()
    for future in work:
        future.result(timeout=60)


def test_a_timeline_ends_with_the_step_and_has_a_lane_for_each_replica(busy, start, tmp_path):
    timeline = start("timeline", NAME, "-o", tmp_path / "step.svg")
    assert "Watching" in timeline.stderr.readline()
    work = workload.start(busy.job, 8, 50_000)
    wait_until(lambda: all(r.load.generated_tokens > 400 for r in busy.job.pool().replicas))
    finish(work)
    assert timeline.wait(30) == 0
    texts = list(ElementTree.parse(tmp_path / "step.svg").getroot().itertext())
    assert {f"Job {NAME} on sim engines", "node-0 [0]", "node-0 [1]", "step-1"} <= set(texts)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["timeline", "nobody"], "nobody"),
        (["timeline", NAME, "-o", "/no/such/folder/step.svg"], "/no/such/folder"),
        (["top"], "needs a terminal"),
    ],
)
def test_a_mistake_is_named_in_one_line(start, arguments, words):
    process = start(*arguments)
    (line,) = process.communicate(timeout=30)[1].splitlines()
    assert words in line and process.returncode == 1


def test_top_follows_the_work_and_rides_out_an_outage(busy, start):
    ours, theirs = pty.openpty()
    top = start("top", "--interval-s=0.1", stdout=theirs)

    def see(words):
        shown = bytearray()

        def has_come():
            while select.select([ours], [], [], 0)[0]:
                shown.extend(os.read(ours, 65536))
            return words.encode() in shown

        wait_until(has_come, timeout=60, what=words)

    see(f"{NAME}/step-1")
    work = workload.start(busy.job, 40, 50_000)
    see("sequences wait for: capacity")
    busy.pool_manager.terminate()
    see("Out of date")
    finish(work)
    busy.pool_manager.restart()
    see("  0 requests pending")
    top.send_signal(signal.SIGINT)
    see("\x1b[?1049l")  # gives the terminal back
    assert top.wait(30) == 0
    os.close(ours), os.close(theirs)
