"""How many tokens each policy makes engines prefill, on multi-turn conversations.

    python -m benchmarks.prefix_reuse

Real services in front of four `sim` engines, whose prefix caches do the counting. Exits with 1
unless session_aware and cache_aware each prefill at most half of what round_robin does.
"""

import argparse
import random
import sys
import tempfile
from typing import get_args

from rollpool.common.config import PolicyKind
from tests.support.models import VOCAB_SIZE, micro_model
from tests.support.sim_pool import SimEngines, set_routing
from tests.support.stack import start_stack

REPLICAS = 4
FIRST_PROMPT_TOKENS, ANSWER_TOKENS, TOOL_TOKENS = 256, 64, 128
TARGET_SHARE = 0.5
ORDINARY_IDS = range(16, VOCAB_SIZE)


def prefilled_tokens(stack, job, policy, conversations, turns, seed=0):
    """Runs fresh conversations under the policy. Returns the tokens sent and those prefilled."""
    set_routing(stack, job, policy=policy)
    engines = SimEngines(job)
    sent, prefilled = engines.counter("prompt_tokens"), engines.counter("prefilled_tokens")
    # Each policy gets text of its own, so that none finds another's in a cache.
    text, order = random.Random(f"{policy} {seed}"), random.Random(seed)
    history = [text.choices(ORDINARY_IDS, k=FIRST_PROMPT_TOKENS) for _ in range(conversations)]
    for _ in range(turns):
        # Tools return in no fixed order. In lock step, round_robin would be sticky by accident.
        futures = {
            i: job.sample(history[i], max_tokens=ANSWER_TOKENS, ignore_eos=True, session_id=str(i))
            for i in order.sample(range(conversations), conversations)
        }
        for i, future in futures.items():
            history[i] += future.result(120).sequences[0].token_ids.tolist()
            history[i] += text.choices(ORDINARY_IDS, k=TOOL_TOKENS)
    return sum(sent()), sum(prefilled())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--conversations", type=int, default=64)
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    workload = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as folder, start_stack(folder, devices=REPLICAS) as stack:
        job = stack.client().create_job(
            "chat", base_model=str(micro_model()), tuning="full", sampler_replicas=REPLICAS
        )
        job.wait_ready(timeout=120)
        counts = {p: prefilled_tokens(stack, job, p, **workload) for p in get_args(PolicyKind)}
    shares = {policy: counts[policy][1] / counts["round_robin"][1] for policy in counts}
    print("| Policy | Tokens sent | Tokens prefilled | Against `round_robin` |")
    print("| --- | --- | --- | --- |")
    for policy, (sent, prefilled) in counts.items():
        print(f"| `{policy}` | {sent:,} | {prefilled:,} | {shares[policy]:.2f} |")
    return int(max(shares["session_aware"], shares["cache_aware"]) > TARGET_SHARE)


if __name__ == "__main__":
    sys.exit(main())
