"""Real vLLM on the CPU for tests: its executable, and the environment and flags that it needs."""

import functools
import subprocess
from pathlib import Path

BUILD_SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "vllm-cpu.sh"

ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}

# Without the last flag vLLM takes most of the machine's memory for its cache.
FLAGS = ["--dtype", "float32", "--enforce-eager", "--kv-cache-memory-bytes", "256M"]


@functools.cache
def executable() -> Path:
    """The `vllm` command. The first call on a machine builds its environment (2.5 GB)."""
    built = subprocess.run([BUILD_SCRIPT], check=True, stdout=subprocess.PIPE, text=True)
    return Path(built.stdout.strip()) / "bin" / "vllm"
