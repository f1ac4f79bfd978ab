"""The sampling steps that are timed, in processes and in virtual time alike."""

import math
import random
from dataclasses import dataclass, field, replace

from rollpool.agent.vllm.calls import SharedPrompt
from rollpool.engine.sim.tokens import END_ID, FIRST_ID
from rollpool.engine.sim_costs import Costs, Lengths
from rollpool.internal.v1.work_pb2 import Start
from rollpool.v1 import sampling_pb2 as sampling

GROUP_SAMPLES = 8
MAX_TOKENS = 2048
PEER_POLICIES = ("round_robin", "power_of_two", "cache_aware")


@dataclass(frozen=True)
class Workload:
    must_reach: float  # the peer's time over ours
    groups_per_replica: int = 8
    replicas: int = 4
    costs: Costs = field(default_factory=lambda: Costs(kv_tokens=52_500))
    lengths: Lengths = field(default_factory=Lengths)
    prompt_tokens: tuple[int, int] = (25, 125)
    slow_speed: float = 1.0  # of one replica in four
    loss_s: float | None = None  # when one replica in four dies; it is not back within the step

    def costs_of(self, replica):
        return replace(self.costs, speed=self.costs.speed * (1 if replica % 4 else self.slow_speed))

    def dying(self):
        return range(0, self.replicas, 4) if self.loss_s is not None else ()

    def groups(self, seed, epoch=0):
        """Each epoch has the same prompts, and samples them anew."""
        text, seeds = random.Random(seed), random.Random(f"{seed} {epoch}")
        return [
            Group(
                text.choices(range(FIRST_ID, END_ID), k=text.randint(*self.prompt_tokens)),
                seeds.getrandbits(62),
            )
            for _ in range(self.groups_per_replica * self.replicas)
        ]


@dataclass(frozen=True)
class Group:
    prompt: list[int]
    seed: int

    def sample_seeds(self):
        """The seeds that an agent gives the engine, so that the peer gets the same lengths."""
        params = sampling.SamplingParams(seed=self.seed)
        request = sampling.SampleRequest(prompt_token_ids=self.prompt, params=params)
        prompt = SharedPrompt(Start(request=request.SerializeToString()))
        return [prompt.seed(index, b"") for index in range(GROUP_SAMPLES)]


_EVEN = Workload(0.97)
_TIGHT = Workload(1.05, 32, costs=Costs(kv_tokens=20_000))
MAIN = {
    "even": _EVEN,
    "tight": _TIGHT,
    "slow": Workload(1.35, slow_speed=0.5),
    "loss": Workload(1.07, loss_s=6.0),
}


def _with_costs(workload, **costs):
    return replace(workload, must_reach=0.97, costs=replace(workload.costs, **costs))


_SLOW_STEPS = {"step_s": 18e-3, "sequence_s": 81e-6, "kv_token_s": 1200e-9}
OTHERS = {
    "even-slow-steps": _with_costs(_EVEN, **_SLOW_STEPS),
    "tight-slow-steps": _with_costs(_TIGHT, **_SLOW_STEPS),
    "even-dear-prefill": _with_costs(_EVEN, prefill_token_s=300e-6),
    "tight-dear-prefill": _with_costs(_TIGHT, prefill_token_s=300e-6),
    "long-prompts": Workload(
        0.97, 16, prompt_tokens=(500, 1500), lengths=Lengths(median=25, max=256)
    ),
}
WORKLOADS = MAIN | OTHERS


def lower_bound_s(workload, groups, lengths):
    """The larger of the longest sample alone and all the work spread evenly.

    `lengths` has each group's. The work counts each prompt's prefill and KV once, and the
    fewest steps that KV allows. A replica that dies counts until then.
    """
    costs = workload.costs
    alone_s = work_s = 0.0
    for group, made in zip(groups, lengths, strict=True):
        size = len(group.prompt)
        work_s += (costs.prefill_token_s + costs.step_s * max(made) / costs.kv_tokens) * size
        for length in made:
            held = length * (size + (length - 1) / 2)
            own_s = costs.sequence_s * length + costs.kv_token_s * held
            work_s += own_s + costs.step_s * (held - length * size) / costs.kv_tokens
            alone_s = max(alone_s, own_s + costs.step_s * length + costs.prefill_token_s * size)
    speeds = [workload.costs_of(replica).speed for replica in range(workload.replicas)]
    dying = sum(speeds[replica] for replica in workload.dying())
    spread_s = work_s / sum(speeds)
    if dying and spread_s > workload.loss_s:
        spread_s = (work_s - dying * workload.loss_s) / (sum(speeds) - dying)
    return max(alone_s / max(speeds), spread_s)


def geometric_mean(values):
    logs = [math.log(value) for value in values]
    return math.exp(sum(logs) / len(logs))


class Comparison:
    """One workload's times over several seeds. Every figure is a geometric mean."""

    def __init__(self, workload):
        self._must_reach = workload.must_reach
        self._ours, self._peers, self._bounds = [], [], []

    def add(self, ours_s, peers_s, bound_s):
        self._ours.append(ours_s)
        self._peers.append(peers_s)
        self._bounds.append(bound_s)

    @property
    def reached(self):
        return min(self._peer_means()) / geometric_mean(self._ours) >= self._must_reach

    def __str__(self):
        ours_s, peers_s = geometric_mean(self._ours), self._peer_means()
        peers = ", ".join(f"{p} {s:.2f}" for p, s in zip(PEER_POLICIES, peers_s, strict=True))
        return (
            f"ratio {min(peers_s) / ours_s:.3f} (must reach {self._must_reach}); "
            f"Rollpool {ours_s:.2f} s, {peers}; "
            f"{ours_s / geometric_mean(self._bounds):.2f} of the lower bound"
        )

    def _peer_means(self):
        return [geometric_mean(times) for times in zip(*self._peers, strict=True)]
