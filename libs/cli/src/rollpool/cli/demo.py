"""`rollpool demo`: the main job on a real model, from nothing, leaving nothing behind."""

from __future__ import annotations

import os
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Table

from rollpool import Batch, Client, Job, Prompt, Sequence
from rollpool.cli import text
from rollpool.cli.local_stack import StackSettings, run_stack
from rollpool.cli.tokenizer import encode, load_tokenizer, require_transformers
from rollpool.common.service import flag

_QUESTIONS = {
    "What is 2 + 3?": 5,
    "What is 15 - 6?": 9,
    "What is 6 * 7?": 42,
    "What is 27 + 19?": 46,
}
# Without an example, a small model writes an essay.
_EXAMPLE = ("What is 4 + 4?", "4 + 4 = 8.")
_GROUP_SIZE = 4
_MAX_TOKENS = 24
_REPLICAS = 2
# As long as the agent gives an engine to download and compile a large --model.
_READY_TIMEOUT_S = 3600.0


@click.command("demo")
@flag(
    "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A Hub name or a model's folder."
)
@flag(
    "--engine",
    type=click.Choice(["auto", "vllm", "local", "sim"]),
    default="auto",
    help="auto takes vLLM if it is installed, else local. sim makes up its tokens.",
)
def command(model: str, engine: str) -> None:
    """Start everything, sample groups of answers from a real model, and stop."""
    require_transformers("the demo")
    console = text.console()
    # Variables that are set for a real deployment must not draw the demo into it.
    env = {name: value for name, value in os.environ.items() if not name.startswith("ROLLPOOL_")}
    console.print("Starting Redis, the pool-manager, a dispatcher and an agent")
    with (
        tempfile.TemporaryDirectory(prefix="rollpool-demo-") as folder,
        run_stack(StackSettings(Path(folder), env, engine)) as stack,
        Client(stack.pool_manager, token="", tls_ca="", tls_cert="", tls_key="") as client,
    ):
        base_model = Path(model) if Path(model).is_dir() else model
        job = client.create_job("demo", base_model, "lora", sampler_replicas=_REPLICAS)
        console.print(f"Loading {text.printable(model)}")
        with console.status("The first run downloads it"):
            tokenizer = load_tokenizer(job.base_model, job.pool().base_commit)
            job.wait_ready(1, _READY_TIMEOUT_S)
            # A machine with one GPU has room for only one.
            placed = [replica for replica in job.pool().replicas if replica.node]
            job.wait_ready(len(placed), _READY_TIMEOUT_S)
        where = f"{len(placed)} {placed[0].engine} replica{'s' if len(placed) > 1 else ''}"
        console.print(f"Sampling {_GROUP_SIZE} answers to {len(_QUESTIONS)} questions on {where}")
        started_at = time.monotonic()
        batch = _sample(job, tokenizer)
        _show(console, batch, tokenizer, time.monotonic() - started_at)


def _sample(job: Job, tokenizer: Any) -> Batch:
    def reward(prompt: Prompt, sequence: Sequence) -> float:
        """1 if the answer's first line ends on the right number."""
        line = _answer(tokenizer, sequence).partition("\n")[0]
        return float(re.findall(r"\d+", line)[-1:] == [str(_QUESTIONS[prompt.data])])

    chat = bool(tokenizer.chat_template)
    prompts = [
        Prompt(encode(tokenizer, *_EXAMPLE, question, chat=chat), data=question)
        for question in _QUESTIONS
    ]
    rollouts = job.rollouts(
        prompts,
        n=_GROUP_SIZE,
        reward=reward,
        keep=lambda group: True,  # a trainer would drop the groups whose rewards are all equal
        max_tokens=_MAX_TOKENS,
        temperature=0.8,
    )
    return rollouts.next_batch(groups=len(prompts))


def _answer(tokenizer: Any, sequence: Sequence) -> str:
    return str(tokenizer.decode(sequence.token_ids.tolist(), skip_special_tokens=True)).strip()


def _show(console: Console, batch: Batch, tokenizer: Any, elapsed_s: float) -> None:
    table = Table("Question and answers", box=box.SIMPLE_HEAD)
    for heading in ("Reward", "Tokens", "Logprob"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Revision", no_wrap=True)
    for group in batch.groups:
        table.add_row(group.prompt.data, style="bold")
        for sequence, reward in zip(group.sequences, group.rewards, strict=True):
            answer = text.printable(" ".join(_answer(tokenizer, sequence).split()))
            table.add_row(
                answer + ("…" if sequence.finish_reason == "length" else ""),
                f"{reward:g}",
                str(len(sequence.token_ids)),
                f"{sequence.logprobs.sum():.1f}",
                ", ".join(span.revision for span in sequence.spans),
                style="green" if reward else "",
            )
        table.add_section()
    console.print(table)
    rewards = [reward for group in batch.groups for reward in group.rewards]
    tokens = batch.report.generated_tokens
    console.print(
        f"{tokens} tokens in {elapsed_s:.1f} s: {tokens / elapsed_s:.0f} tokens per second. "
        f"Mean reward {sum(rewards) / len(rewards):.2f}."
    )
