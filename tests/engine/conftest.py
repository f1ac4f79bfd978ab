"""One engine of each kind serves the whole conformance suite, since vLLM is slow to start."""

import contextlib

import pytest

from tests.support import models
from tests.support.engines import start_engine

KINDS = [
    "sim",
    pytest.param("local", marks=pytest.mark.slow),
    pytest.param("vllm", marks=pytest.mark.vllm),
]


@pytest.fixture(scope="session")
def base():
    return models.tiny_model(generation_config=True)


@pytest.fixture(scope="session", params=KINDS)
def live_engine(request, base):
    """Gives the running engine, and starts another if a test has ended it."""
    flags = ["--served-model-name", "tiny", "--logprobs-mode", "processed_logprobs"]
    flags += ["--enable-lora", "--max-loras", "2", "--max-cpu-loras", "2", "--max-num-seqs", "16"]
    flags += ["--sim-speed", "10"] if request.param == "sim" else []
    with contextlib.ExitStack() as stack:
        engines = []

        def get():
            if not engines or engines[-1].process.poll() is not None:
                engines.append(stack.enter_context(start_engine(request.param, base, *flags)))
            return engines[-1]

        yield get


@pytest.fixture
def engine(live_engine):
    return live_engine()
