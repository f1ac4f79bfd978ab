"""GRPO in plain PyTorch, sampling through Rollpool: a model learns to go on with digits.

    rollpool up                                  # in another terminal
    python examples/grpo.py --tuning lora        # or: --tuning full

Every step also proves that the samples came from the weights that were just published. That check
needs engines that compute in float32. The plot needs matplotlib.
"""

import argparse
import copy
import itertools
import sys
import tempfile
import uuid

import torch
from matplotlib.figure import Figure
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

from rollpool import Client

PROMPTS = [
    "The answer is",
    "Today I saw",
    "It will take",
    "There are about",
    "She has bought",
    "I will need",
    "We waited for",
    "The price is",
]
GROUPS, GROUP_SIZE, MAX_TOKENS = 4, 8, 4
LEARNING_RATE = {"lora": 1e-3, "full": 5e-5}
LOGPROB_TOLERANCE = 1e-3


def load_model(name, tuning):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if tuning == "lora":
        model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    return model.eval()  # no dropout: the trainer must compute what the sampler does


def token_logprobs(model, groups):
    """The logprob of every sampled token, sequence after sequence, in one flat tensor."""
    rows = [(g.prompt.token_ids, s.token_ids) for g in groups for s in g.sequences]
    ids = torch.zeros(len(rows), max(len(p) + len(s) for p, s in rows), dtype=torch.long)
    sampled = torch.zeros_like(ids, dtype=torch.bool)
    for row, (prompt, output) in enumerate(rows):  # padding on the right needs no attention mask
        ids[row, : len(prompt) + len(output)] = torch.tensor([*map(int, [*prompt, *output])])
        sampled[row, len(prompt) : len(prompt) + len(output)] = True
    logits = model(input_ids=ids[:, :-1]).logits[sampled[:, 1:]]
    return logits.log_softmax(-1).gather(1, ids[sampled][:, None])[:, 0]


def grpo_loss(logprobs, groups):
    """One update for each batch is on-policy, so there is no ratio to clip."""
    rewards = torch.tensor([list(group.rewards) for group in groups])
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    lengths = torch.tensor([len(s.token_ids) for group in groups for s in group.sequences])
    return -(advantages.flatten().repeat_interleave(lengths) * logprobs).mean()


@torch.no_grad()
def check_sampler(groups, logprobs, previous_model):
    """The sampler must match these weights, and must not match those of the step before."""
    theirs = torch.cat([torch.tensor(s.logprobs) for group in groups for s in group.sequences])
    error = (theirs - logprobs).abs().max().item()
    if not error <= LOGPROB_TOLERANCE:
        sys.exit(f"The sampler's logprobs are {error:.1e} from the trainer's.")
    if previous_model is None:
        return f"logprob error {error:.1e}"
    stale_error = (theirs - token_logprobs(previous_model, groups)).abs().max().item()
    if not stale_error > LOGPROB_TOLERANCE:
        sys.exit(f"The previous step's weights match the sampler too, to {stale_error:.1e}.")
    return f"logprob error {error:.1e} (previous weights: {stale_error:.1e})"


def train(job, model, tokenizer, learning_rate, steps):
    def reward(prompt, sequence):
        """The share of digits. A little for short text keeps rewards apart until digits appear."""
        text = tokenizer.decode(sequence.token_ids.tolist())
        return (sum(char.isdigit() for char in text) + 0.01) / (len(text) or MAX_TOKENS)

    rollouts = job.rollouts(
        itertools.cycle([tokenizer.encode(prompt) for prompt in PROMPTS]),
        n=GROUP_SIZE,
        max_tokens=MAX_TOKENS,
        reward=reward,
        keep=lambda group: True,  # so that the mean reward is over every group that was drawn
    )
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained, lr=learning_rate)
    previous_model, mean_rewards = None, []
    for step in range(steps):
        revision = f"step-{step}"
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            job.publish(revision, folder)
        groups = rollouts.next_batch(groups=GROUPS, revision=revision).groups

        logprobs = token_logprobs(model, groups)
        agreement = check_sampler(groups, logprobs, previous_model)
        mean_rewards.append(sum(sum(group.rewards) for group in groups) / (GROUPS * GROUP_SIZE))
        print(f"{revision}: mean reward {mean_rewards[-1]:.3f}, {agreement}", flush=True)

        previous_model = copy.deepcopy(model)
        grpo_loss(logprobs, groups).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return mean_rewards


def plot(mean_rewards, title, path):
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots(subplot_kw={"title": title, "xlabel": "step", "ylabel": "mean reward"})
    axes.plot(mean_rewards, marker="o")
    figure.savefig(path)
    print(f"Saved the plot as {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--address", default="127.0.0.1:7400", help="the pool-manager")
    parser.add_argument("--tuning", choices=["lora", "full"], default="lora")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=14)
    parser.add_argument("--plot", default="grpo.png", help="where to save the reward curve")
    args = parser.parse_args()

    torch.manual_seed(0)
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    with Client(args.address) as client:
        name = f"grpo-{uuid.uuid4().hex[:8]}"
        job = client.create_job(name, base_model=args.model, tuning=args.tuning)
        try:
            model = load_model(args.model, args.tuning)
            mean_rewards = train(job, model, tokenizer, LEARNING_RATE[args.tuning], args.steps)
        finally:
            job.delete()
    plot(mean_rewards, f"GRPO, {args.tuning} tuning", args.plot)


if __name__ == "__main__":
    main()
