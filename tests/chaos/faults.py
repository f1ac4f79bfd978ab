"""Kills, freezes and terminates a stack's own processes, and brings each of them back."""

import asyncio
import contextlib
import itertools
import signal
import time
from collections import Counter

import psutil

KINDS = "dispatcher", "pool-manager", "agent", "engine", "redis"
SIGNALS = signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM
# An outage is shorter or longer than a lease. Once every kind has had every signal, a few
# last long enough for a node to be given up.
OUTAGE_S, LONG_OUTAGE_S, LONG_SHARE = (0.2, 5.0), 13.0, 0.06
POLL_S = 0.05


class Faults:
    def __init__(self, stack, trainers, random):
        self._stack, self._trainers, self._random = stack, trainers, random
        self._down = set()
        self._publish_began = asyncio.Event()
        self.struck = Counter()  # by kind
        self.during_publishes = 0
        for trainer in trainers:
            trainer.on_publish = self._publish_began.set

    async def run(self, count, progress):
        """Spreads the faults evenly over `progress()`, from 0 to 1. Returns when all are over."""
        async with asyncio.TaskGroup() as outages:
            for number, (kind, sent) in enumerate(itertools.islice(self._deal(), count)):
                long = number >= len(KINDS) * len(SIGNALS) and self._random.random() < LONG_SHARE
                outage_s = LONG_OUTAGE_S if long else self._random.uniform(*OUTAGE_S)
                victim = None
                while not victim:
                    await asyncio.sleep(POLL_S)
                    if progress() >= (number + 0.5) / count:
                        victim = await self._choose(kind, in_publish=number % 2)
                self._down.add(victim)
                self.struck[kind] += 1
                self.during_publishes += any(trainer.publishing for trainer in self._trainers)
                when = f"{time.strftime('%X')} {progress():4.0%}"
                print(f"{when} {sent.name} to {_name(victim)} for {outage_s:.1f} s", flush=True)
                outages.create_task(self._strike(victim, sent, outage_s))

    def _deal(self):
        """Each round has every kind, and three rounds give each kind every signal."""
        while True:
            signals = {kind: self._random.sample(SIGNALS, len(SIGNALS)) for kind in KINDS}
            for _ in SIGNALS:
                for kind in self._random.sample(KINDS, len(KINDS)):
                    yield kind, signals[kind].pop()

    async def _choose(self, kind, *, in_publish):
        """Mostly the one that reads or leads. None while all of the kind are down."""
        stack = self._stack
        services = {
            "dispatcher": stack.dispatchers,
            "pool-manager": stack.pool_managers,
            "redis": [stack.redis],
        }
        found = [each for each in services.get(kind, stack.agents) if each not in self._down]
        if kind == "engine":
            found = await asyncio.to_thread(_engines, found)
        elif self._random.random() < 0.8:
            found = [each for each in found if _is_in_charge(each.output())] or found
        if found and in_publish and not any(trainer.publishing for trainer in self._trainers):
            self._publish_began.clear()
            await self._publish_began.wait()
        found = [each for each in found if each not in self._down]
        return self._random.choice(found) if found else None

    async def _strike(self, victim, sent, outage_s):
        is_engine = isinstance(victim, psutil.Process)  # its agent starts it again
        send = victim.send_signal if is_engine else victim.signal
        with contextlib.suppress(psutil.NoSuchProcess):
            send(sent)
            await asyncio.sleep(outage_s)
            if sent == signal.SIGSTOP:
                send(signal.SIGCONT)
            elif not is_engine:
                await asyncio.to_thread(victim.wait, 60)
                await asyncio.to_thread(victim.restart)
        self._down.remove(victim)


def _engines(agents):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [psutil.Process(pid) for agent in agents for pid in agent.engine_pids().values()]
    return []


def _is_in_charge(log):
    reads = log.count("with epoch") > log.count("stopped reading")
    return reads or log.rfind("leading, with") > log.rfind("no longer leading")


def _name(victim):
    return f"engine {victim.pid}" if isinstance(victim, psutil.Process) else victim.name
