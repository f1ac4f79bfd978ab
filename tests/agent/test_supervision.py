"""A real agent owns its engines' whole process trees, and judges them by their progress."""

import json
import signal
import sys
from pathlib import Path

import psutil
import pytest
import pytest_asyncio

from rollpool.v1 import resources_pb2 as resources
from tests.agent.rig import PoolManager, alive, assignment, start_agent, state_of
from tests.support.models import micro_model
from tests.support.waiting import async_wait_until

# As vLLM does, it has a worker that outlives the front process. This one also leaves the session.
FORKING_ENGINE = """#!{python}
import os, sys, time
if not os.fork():
    os.setsid()
    time.sleep(600)
    os._exit(0)
os.execv(sys.executable, [sys.executable, "-m", "rollpool.engine", "sim", *sys.argv[2:]])
"""

# One GPU of 80. The engine holds 70 at the first reading, none from the second on, and from the
# third a trainer holds 40 for as long as its file exists.
FAKE_NVML = """
import pathlib, types
NVMLError = OSError
nvmlInit = nvmlShutdown = lambda: None
nvmlDeviceGetCount = lambda: 1
nvmlDeviceGetHandleByIndex = nvmlDeviceGetName = nvmlDeviceGetUUID = str
readings = iter([80, 10, 80])  # discovery comes first
trainer = pathlib.Path(__file__).with_name("trainer")
def nvmlDeviceGetMemoryInfo(handle):
    return types.SimpleNamespace(total=80, free=next(readings, 40 if trainer.exists() else 80))
"""

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_agent():
    async with start_agent() as agent:
        yield agent


@pytest_asyncio.fixture(loop_scope="module")
async def agent(shared_agent):
    yield shared_agent
    shared_agent.manager.assign()
    await shared_agent.manager.last(lambda report: not report.replicas)


@pytest.fixture
def forking(tmp_path):
    script = tmp_path / "vllm"
    script.write_text(FORKING_ENGINE.format(python=sys.executable))
    script.chmod(0o755)
    return {"engine": "auto", "env": {"PATH": str(tmp_path)}}


def faulty(**faults):
    return assignment(micro_model(), engine_args=["--sim-faults", json.dumps(faults)])


async def tree_of(agent):
    """The guard, the front process and the worker."""
    await async_wait_until(lambda: len(alive(agent.descendants())) == 3)
    [guard] = psutil.Process(agent.process.pid).children()
    [front] = guard.children()
    return guard, front, *front.children()


async def test_a_killed_front_process_takes_its_tree_along_before_the_restart(forking):
    async with start_agent(**forking) as agent:
        reader = await agent.serve(assignment(micro_model()))
        await reader.hold({"": ""})
        load_id, tree = reader.replicas["r"].load_id, await tree_of(agent)
        attempt_id = await reader.start_long()
        tree[1].kill()

        outcome = await reader.ended(attempt_id)
        assert outcome.end == "LOST" and outcome.ids
        await reader.state("STARTING")
        assert not alive(tree)
        assert (await reader.state("READY")).load_id != load_id
        assert (await reader.sample()).end == "FINISHED"

        tree = await tree_of(agent)
        agent.manager.assign()
        await agent.manager.last(lambda report: not report.replicas)
        assert not alive(tree)


@pytest.mark.parametrize(
    ("number", "starting"),
    [
        (signal.SIGKILL, True),
        (signal.SIGTERM, False),
        pytest.param(signal.SIGKILL, False, marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, True, marks=pytest.mark.slow),
    ],
)
async def test_no_engine_process_or_folder_outlives_the_agent(forking, number, starting):
    async with start_agent(**forking) as agent:
        if starting:
            agent.manager.assign(faulty(slow_start={"seconds": 600}))
        else:
            await agent.serve(faulty())
        tree = await tree_of(agent)
        [scratch] = [Path(word) for word in tree[0].cmdline() if "rollpool-replica-" in word]
        assert scratch.is_dir()
        agent.process.send_signal(number)
        status = await agent.process.wait()
        if number == signal.SIGTERM:
            assert status == 0 and not alive(tree)
            assert agent.manager.reports[-1].leaving
        await async_wait_until(lambda: not alive(tree))
        assert not scratch.exists()


async def test_an_engine_does_not_outlive_its_guard(agent):
    reader = await agent.serve(faulty())
    tree = agent.descendants()
    psutil.Process(agent.process.pid).children()[0].kill()
    await reader.state("STARTING")
    assert not alive(tree)


async def test_an_engine_that_cannot_start_fails_in_its_own_words(tmp_path):
    async with start_agent("--log-dir", tmp_path) as agent:
        agent.manager.assign(faulty(fail_start={"message": "CUDA out of memory"}))
        reader = await agent.reader()
        assert "CUDA out of memory" in (await reader.state("FAILED")).replica.reason
        await reader.state("STARTING")
        assert "CUDA out of memory" in (tmp_path / "engine-r.log").read_text()


@pytest.mark.slow
async def test_an_engine_that_makes_no_tokens_loses_its_work_and_is_restarted():
    async with start_agent("--stall-timeout-s", 1) as agent:
        reader = await agent.serve(faulty())
        load_id = reader.replicas["r"].load_id
        await reader.faults(stall={})
        outcome = await reader.sample()
        assert (outcome.end, outcome.error) == (
            "LOST",
            "the engine had work and made no token for 1 s",
        )
        await reader.replica(lambda r: state_of(r) == "READY" and r.load_id != load_id)
        assert (await reader.sample()).end == "FINISHED"


@pytest.mark.slow
async def test_an_engine_that_is_slow_to_answer_probes_or_to_load_is_left_alone():
    async with start_agent("--stall-timeout-s", 1.5) as agent:
        reader = await agent.serve(faulty())
        tree = agent.descendants()
        await reader.faults(slow_probes={"seconds": 600}, slow_load={"seconds": 3})
        assert (await reader.sample(max_tokens=600)).end == "FINISHED"
        await reader.hold({"r1": micro_model(1)})
        assert alive(tree) == tree


@pytest.mark.slow
async def test_a_stop_ends_an_attempt_even_if_the_engine_is_frozen(agent):
    reader = await agent.serve(faulty())
    attempt_id = await reader.start_long()
    agent.descendants()[-1].suspend()
    await reader.send(stop_ids=[attempt_id])
    outcome = await reader.ended(attempt_id)
    assert outcome.end == "STOPPED" and outcome.ids


async def test_a_draining_replica_finishes_its_work_and_takes_no_more(agent):
    reader = await agent.serve(assignment(micro_model()))
    attempt_id = await reader.start_long()
    agent.manager.assign(assignment(micro_model(), draining=True))
    assert (await reader.state("DRAINING")).running_attempts == 1
    assert (await reader.sample()).end == "REFUSED"
    await reader.send(stop_ids=[attempt_id])
    assert (await reader.ended(attempt_id)).end == "STOPPED"
    await agent.manager.last(lambda report: not report.replicas[0].running_attempts)


async def test_engines_go_on_without_a_pool_manager_and_the_next_one_is_found():
    flags = ["--node", "n1", "--label", "role=a=b", "--devices", "H100,A100"]
    async with PoolManager() as standby, start_agent(*flags, standby=standby) as agent:
        reader = await agent.serve(faulty())
        load_id = reader.replicas["r"].load_id
        standby.assign(faulty())
        await agent.manager.stop()
        assert (await reader.sample()).end == "FINISHED"
        report = await standby.last(lambda report: report.replicas)
        assert report.replicas[0].load_id == load_id
        assert (report.node.name, report.node.labels) == ("n1", {"role": "a=b"})
        assert [device.product for device in report.node.devices] == ["H100", "A100"]


@pytest.mark.slow
async def test_a_pool_manager_that_was_replaced_is_left_though_its_stream_stays_open():
    async with PoolManager() as standby, start_agent(standby=standby) as agent:
        await agent.manager.last(lambda report: report.agent_id)
        await agent.manager.server.set_serving(False)
        report = await standby.last(lambda report: report.agent_id)
        assert report.agent_id == agent.manager.reports[-1].agent_id


@pytest.mark.slow
async def test_a_replica_wakes_only_once_the_memory_that_it_gave_up_is_free(tmp_path):
    (tmp_path / "pynvml.py").write_text(FAKE_NVML)
    awake, asleep = (assignment(micro_model(), colocated=True, asleep=a) for a in (False, True))
    async with start_agent(env={"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0"}) as agent:
        reader = await agent.serve(awake)
        (tmp_path / "trainer").touch()
        agent.manager.assign(asleep)
        await reader.state("ASLEEP")
        agent.manager.assign(awake)
        await reader.replica(lambda report: "memory" in report.replica.reason)
        assert (await reader.engine("/is_sleeping"))["is_sleeping"]
        (tmp_path / "trainer").unlink()
        await reader.state("READY")
        assert (await reader.sample()).end == "FINISHED"


async def test_a_decode_replica_takes_over_the_kv_of_a_prefill_replica(agent):
    model, prompt = micro_model(), list(range(20, 420))
    reader = await agent.serve(
        assignment(model, "first", mode=resources.REPLICA_MODE_PREFILL),
        assignment(model, mode=resources.REPLICA_MODE_DECODE, devices=[1]),
    )
    first = await reader.sample(prompt, replica_id="first", attempt={"prefill_only": True})
    assert (first.end, first.ids) == ("PREFILLED", [])
    handed = {"kv_transfer_params": first.progress[-1].kv_transfer_params}
    assert len((await reader.sample(prompt, attempt=handed)).ids) == 8
    assert (await reader.stats())["transferred_tokens"] > 300
