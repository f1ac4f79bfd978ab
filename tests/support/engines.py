"""Starts `sim`, `local` or real vLLM as a process on a free port, and leaves nothing behind."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

from tests.support import vllm

# What the agent needs from an engine that it attaches to. LoRA also needs `--enable-lora`.
FLAGS = ["--enable-scale-out", "--generation-config", "vllm"]
ENV = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
START_TIMEOUT_S = 280


@dataclass
class RunningEngine:
    kind: str
    url: str
    process: subprocess.Popen
    log_path: Path
    http: httpx.Client

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def kill(self) -> None:
        """Kills the whole process tree at once."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def faults(self, **faults) -> None:
        """`sim` only. Replaces its faults: `faults(abort={"count": 2})`, or `faults()` for none."""
        self.http.post("/sim/faults", json=faults).raise_for_status()

    def stats(self) -> dict:
        """`sim` only."""
        return self.http.get("/sim/stats").raise_for_status().json()

    def generate(self, prompt, *, model=None, body=None, **params) -> dict:
        """One call with logprobs. Gives the first choice, its logprobs as a list of numbers."""
        request = {"model": model, "token_ids": prompt, "sampling_params": {"logprobs": 0} | params}
        response = self.http.post("/inference/v1/generate", json=request | (body or {}))
        assert response.status_code == 200, response.text
        choice = response.json()["choices"][0]
        return choice | {"logprobs": [token["logprob"] for token in choice["logprobs"]["content"]]}

    def metric(self, name) -> float:
        lines = self.http.get("/metrics").text.splitlines()
        [line] = [line for line in lines if line.startswith(f"vllm:{name}{{")]
        return float(line.rsplit(" ", 1)[1])

    def is_up(self) -> bool:
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/version").status_code == 200
        return False

    def wait_ready(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while self.process.poll() is None and time.monotonic() < deadline:
            if self.is_up():
                return
            time.sleep(0.02)
        raise RuntimeError(f"{self.kind} did not start:\n{self.log()[-4000:]}")


@contextlib.contextmanager
def start_engine(kind, model, *flags, env=None, port=None, faults=None, bare=False, wait=True):
    """Runs an engine for the length of a `with` block.

    `bare` leaves out FLAGS and ENV. With `wait=False` several can start side by side; call
    `wait_ready` on each.
    """
    port = port or _free_port()
    if kind == "vllm":
        command, own_env = [vllm.executable(), "serve", model, *vllm.FLAGS], vllm.ENV
    else:
        command = [sys.executable, "-m", "rollpool.engine", kind, model]
        own_env = {"OMP_NUM_THREADS": "1"}
    command += ["--host", "127.0.0.1", "--port", port, *([] if bare else FLAGS), *flags]
    if faults:
        command += ["--sim-faults", json.dumps(faults)]
    url = f"http://127.0.0.1:{port}"
    with (
        tempfile.NamedTemporaryFile(prefix=f"{kind}-", suffix=".log") as log,
        httpx.Client(base_url=url, timeout=120, trust_env=False) as http,
    ):
        process = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | own_env | ({} if bare else ENV) | (env or {}),
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        engine = RunningEngine(kind, url, process, Path(log.name), http)
        try:
            if wait:
                engine.wait_ready()
            yield engine
        finally:
            engine.kill()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
