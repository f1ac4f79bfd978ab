"""Models of vllm-router's policies: each sample goes out at once, and again if its engine dies."""

import random

from benchmarks.step_workloads import MAX_TOKENS
from benchmarks.virtual.engines import HOP_S, Clock, Engine

# cache_aware follows the prefix unless loads differ by both of these, which are its defaults.
BALANCE_REQUESTS, BALANCE_RATIO = 64, 1.5


class Peer:
    def __init__(self, workload, policy, seed):
        self._workload, self._clock, self._rng = workload, Clock(), random.Random(seed)
        self._pick = getattr(self, f"_{policy}")
        self._engines = [
            Engine(self._clock, workload.costs_of(replica), workload.lengths)
            for replica in range(workload.replicas)
        ]
        self._running = {engine: {} for engine in self._engines}
        self._turn = self._left = 0
        self._homes = {}
        self._cached_tokens = dict.fromkeys(self._engines, 0)

    def step(self, groups):
        """The seconds until every sample is back."""
        for group in groups:
            for seed in group.sample_seeds():
                self._left += 1
                self._clock.after(2 * HOP_S, self._send, group, seed)
        for replica in self._workload.dying():
            self._clock.after(self._workload.loss_s, self._kill, self._engines[replica])
        return self._clock.run(lambda: not self._left) + 2 * HOP_S

    def _send(self, group, seed):
        engine = self._pick(group)

        def done(sequence):
            del self._running[engine][sequence]
            self._left -= 1

        self._running[engine][engine.start(group.prompt, MAX_TOKENS, seed, done)] = group, seed

    def _kill(self, engine):
        engine.kill()
        self._engines = [each for each in self._engines if each.alive]
        for group, seed in self._running[engine].values():
            self._clock.after(2 * HOP_S, self._send, group, seed)

    def _load(self, engine):
        return len(self._running[engine])

    def _round_robin(self, group):
        self._turn += 1
        return self._engines[self._turn % len(self._engines)]

    def _power_of_two(self, group):
        return min(self._rng.sample(self._engines, 2), key=self._load)

    def _cache_aware(self, group):
        loads = [self._load(engine) for engine in self._engines]
        if max(loads) - min(loads) > BALANCE_REQUESTS and max(loads) > BALANCE_RATIO * min(loads):
            return min(self._engines, key=self._load)
        home = self._homes.get(group.seed)
        if home is None or not home.alive:
            home = self._homes[group.seed] = min(self._engines, key=self._cached_tokens.get)
            self._cached_tokens[home] += len(group.prompt)
        return home
