"""Which devices a node has, by a fake NVML, and how an engine is started on them."""

import json
import sys
from types import SimpleNamespace

import pynvml
import pytest
from click.testing import CliRunner

from rollpool.agent.command import command
from rollpool.agent.devices import find_devices, free_memory_bytes, warn_if_gpus_are_missing
from rollpool.agent.vllm import launch
from rollpool.agent.vllm.kv_store import KvStore, redirect_store
from rollpool.common.errors import RollpoolError
from rollpool.common.model_config import ConfigJson
from rollpool.v1 import resources_pb2 as resources
from tests.agent.rig import assignment

GIB = 2**30
UNKNOWN = ConfigJson({})


@pytest.fixture
def gpus(monkeypatch):
    products = ["H100", "H100", "A100"]

    def start():
        if not products:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    fakes = {
        "nvmlInit": start,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(products),
        "nvmlDeviceGetHandleByIndex": lambda i: i,
        "nvmlDeviceGetName": lambda i: products[i],
        "nvmlDeviceGetUUID": lambda i: f"GPU-{i}abc-def",
        "nvmlDeviceGetMemoryInfo": lambda i: SimpleNamespace(total=80 * GIB, free=i * GIB),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(pynvml, name, fake)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return products


@pytest.mark.parametrize(
    ("visible", "declared", "expected"),
    [
        (None, None, [("H100", "0"), ("H100", "1"), ("A100", "2")]),
        ("2, 0", None, [("A100", "2"), ("H100", "0")]),
        ("GPU-2abc,-1,0", None, [("A100", "2")]),
        ("", None, [("cpu", ""), ("cpu", "")]),
        ("", "1", [("cpu", "")]),
        ("1,2", "1", [("H100", "1")]),
        ("2", "big", [("big", "2")]),
        ("MIG-a,MIG-b", "slice, slice", [("slice", "MIG-a"), ("slice", "MIG-b")]),
    ],
)
def test_slots_are_the_visible_gpus_or_what_is_declared(
    gpus, monkeypatch, visible, declared, expected
):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    slots = find_devices(declared)
    assert [(slot.device.product, slot.cuda_id) for slot in slots] == expected
    assert [slot.device.index for slot in slots] == list(range(len(expected)))


def test_memory_comes_from_nvml_and_a_machine_without_it_has_cpu_slots(gpus):
    slots = find_devices(None)
    assert (slots[0].device.memory_bytes, free_memory_bytes(slots[1:])) == (
        80 * GIB,
        [GIB, 2 * GIB],
    )
    gpus.clear()
    assert [slot.device.product for slot in find_devices(None)] == ["cpu", "cpu"]


@pytest.mark.parametrize(
    ("engine", "declared", "in_pod", "warns"),
    [
        ("vllm", "2", False, True),
        ("vllm", None, False, True),
        ("vllm", "cpu,cpu", False, False),
        ("local", "2", True, True),
        ("local", "2", False, False),
        ("sim", "2", True, False),
    ],
)
def test_an_engine_that_wants_gpus_and_sees_none_is_warned_of(
    gpus, monkeypatch, caplog, engine, declared, in_pod, warns
):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    if not in_pod:
        monkeypatch.delenv("KUBERNETES_SERVICE_HOST")
    warn_if_gpus_are_missing(find_devices(declared), declared, engine)
    assert not caplog.text
    gpus.clear()
    warn_if_gpus_are_missing(find_devices(declared), declared, engine)
    assert ("no GPU is visible" in caplog.text) == warns


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--devices", "0"], "from 1 to"),
        (["--devices", "4"], "only 3 GPUs"),
        (["--devices", "H100,,"], "a number or a list"),
        (["--label", "role"], "KEY=VALUE"),
        (["--engine-url", "localhost:8000"], "http://HOST:PORT"),
        (["--engine-url", "http://me:secret@127.0.0.1:1"], "use --engine-api-key"),
        (["--listen", "0.0.0.0:0"], "--insecure"),
        (["--pool-manager", ","], "--pool-manager is empty"),
    ],
)
def test_a_bad_flag_ends_the_command_with_the_cause(gpus, monkeypatch, flags, words):
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    result = CliRunner().invoke(command, ["--listen", "127.0.0.1:0", *flags])
    assert result.exit_code == 1
    assert words in result.output and "secret" not in result.output


def test_auto_prefers_vllm_then_local_and_never_takes_sim(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    assert launch.choose_engine("auto")[0] == "local"
    monkeypatch.setattr(launch.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(RollpoolError, match=r"rollpool\[local\]"):
        launch.choose_engine("auto")
    (tmp_path / "vllm").touch(0o755)
    assert launch.choose_engine("auto") == ("vllm", [str(tmp_path / "vllm"), "serve"])


def launcher(*engine_args):
    return launch.Launcher("vllm", ["vllm", "serve"], find_devices(None), engine_args, "n1", None)


def test_an_engine_gets_its_devices_its_pin_and_loopback_whatever_the_arguments_say(gpus):
    wanted = assignment("--help", devices=[1, 2], base_commit="abc", colocated=True)
    argv = launcher("--host", "0.0.0.0").argv(wanted, 1234, UNKNOWN)
    assert argv[2] == "./--help"
    assert argv[-4:] == ["--host", "127.0.0.1", "--port", "1234"]
    assert {"--revision=abc", "--enable-sleep-mode"} <= set(argv)
    assert argv[argv.index("--tensor-parallel-size") + 1] == "2"
    env = launcher().env(wanted, {"OMP_NUM_THREADS": "7", "ROLLPOOL_TOKEN": "secret"})
    assert "secret" not in env.values()
    assert (env["CUDA_VISIBLE_DEVICES"], env["OMP_NUM_THREADS"]) == ("1,2", "7")


def test_the_operators_kv_connector_replaces_nixl(gpus):
    wanted = assignment("m", mode=resources.REPLICA_MODE_PREFILL)
    assert "NixlConnector" in str(launcher().argv(wanted, 1, UNKNOWN))
    assert "NixlConnector" not in str(launcher("--kv_transfer_config={}").argv(wanted, 1, UNKNOWN))


def test_the_example_connector_gets_one_shared_folder_for_each_set_of_weights(tmp_path):
    extra = {"shared_storage_path": str(tmp_path / "shared")}
    config = {"kv_connector": "ExampleConnector", "kv_connector_extra_config": extra}
    folders = []
    for name, digest in (("a", "r1"), ("b", "r1"), ("b", "r2")):
        given = [f"--kv-transfer-config={json.dumps(config)}", "--enforce-eager"]
        argv, store = redirect_store(given, tmp_path / name, "model")
        assert str(tmp_path / name) in argv[1] and argv[2] == "--enforce-eager"
        store.switch(digest, f"/weights/{digest}")
        folders.append((tmp_path / name).resolve())
    assert folders[0] == folders[1] != folders[2]


def test_stored_kv_goes_once_its_weights_have_left_the_store(tmp_path):
    store, folders = KvStore(tmp_path / "shared", tmp_path / "link", "model"), {}
    for digest in ("", "r1", "r2", "r3"):
        (tmp_path / digest).mkdir(exist_ok=True)
        store.switch(digest, str(tmp_path / digest) if digest else "")
        folders[digest] = (tmp_path / "link").resolve()
        (folders[digest] / "kv").touch()
    (tmp_path / "r1").rmdir()
    store.sweep()
    assert [digest for digest, folder in folders.items() if folder.exists()] == ["", "r2", "r3"]
