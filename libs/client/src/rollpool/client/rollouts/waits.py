"""Says what a batch is waiting for: engines, agents, rewards, tools, or the data."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rollpool.client.future import EXPLAIN_S
from rollpool.client.rollouts.sampler import Sampler
from rollpool.common.errors import RollpoolError

log = logging.getLogger("rollpool.client.rollouts")

LOOK_EVERY_S = 1.0
# The log is warned once nothing has moved for this long, and after that only now and then.
QUIET_S = 10.0
REPEAT_S = 60.0


class Waits:
    """Records what one batch is waiting for, for as long as each wait lasts."""

    def __init__(self, job: Sampler) -> None:
        self.for_data = False
        self._job = job
        self._requests: dict[str, str] = {}  # the session of each, oldest first
        self._calls: dict[object, tuple[str, int, float]] = {}  # function, draw and start, likewise
        self._endpoints: list[str] = []  # the session of each
        self._ended = 0
        self._oldest_tokens = 0  # what the oldest request had made when it was last asked

    @contextmanager
    def request(self, request_id: str, session_id: str) -> Iterator[None]:
        self._requests[request_id] = session_id
        try:
            yield
        finally:
            del self._requests[request_id]
            self._ended += 1

    @contextmanager
    def call(self, function: str, draw: int) -> Iterator[None]:
        key = object()
        self._calls[key] = function, draw, time.monotonic()
        try:
            yield
        finally:
            del self._calls[key]
            self._ended += 1

    @contextmanager
    def endpoint(self, session_id: str) -> Iterator[None]:
        """Its turns go through the gateway, so they are not seen here."""
        self._endpoints.append(session_id)
        try:
            yield
        finally:
            self._endpoints.remove(session_id)

    def describe(self, oldest_request: str = "") -> str:
        parts = []
        if self._requests:
            parts.append(f"engines ({_count(len(self._requests), 'request')}{oldest_request})")
        calls = Counter(function for function, _, _ in self._calls.values())
        sampling = set(self._requests.values())
        if agents := len(set(self._endpoints) - sampling):
            parts.append(f"agents ({_count(agents, 'episode')}, in turns or tools at an endpoint)")
        if busy := max(0, calls.pop("episode", 0) - len(sampling) - agents):
            parts.append(f"tools or rewards ({_count(busy, 'episode')} between turns)")
        for function, count in calls.items():
            _, draw, since_s = next(call for call in self._calls.values() if call[0] == function)
            parts.append(
                f"{'keep' if function == 'keep' else 'rewards'} ({_count(count, 'call')}; the "
                f"oldest, on draw {draw}, for {time.monotonic() - since_s:.0f} s)"
            )
        if self.for_data:
            parts.append("the data's next prompt")
        return f"waiting for {' and for '.join(parts)}" if parts else ""

    async def explain(self) -> str:
        """The same, with the pool's own word on the oldest request."""
        if not self._requests:
            return self.describe()
        try:
            async with asyncio.timeout(EXPLAIN_S):
                status = await self._job.status(next(iter(self._requests)))
        except RollpoolError as error:
            return self.describe(f"; {error.message}")
        except TimeoutError:
            return self.describe("; the dispatcher does not answer")
        self._oldest_tokens = status.generated_tokens
        return self.describe(f"; the oldest is {status}")

    async def watch(self, counts: Callable[[], str], show: Callable[[str], None] | None) -> None:
        """Until it is cancelled, tells `show`, or else the log. A busy pool is asked nothing."""
        moved_s = noted_s = time.monotonic()
        warn_at_s, seen = moved_s + QUIET_S, (self._ended, self._oldest_tokens)
        while True:
            await asyncio.sleep(LOOK_EVERY_S)
            why = await self.explain() if self._ended == seen[0] else self.describe()
            now_s = time.monotonic()
            if seen != (seen := (self._ended, self._oldest_tokens)):
                moved_s, warn_at_s = now_s, max(warn_at_s, now_s + QUIET_S)
            if show:
                show(why)
            elif now_s >= warn_at_s:
                log.warning("%s; nothing has moved for %.0f s, %s", counts(), now_s - moved_s, why)
                noted_s, warn_at_s = now_s, now_s + REPEAT_S
            elif now_s > noted_s + REPEAT_S:
                log.info("%s; %s", counts(), why)
                noted_s = now_s


def _count(number: int, thing: str) -> str:
    return f"{number} {thing}{'' if number == 1 else 's'}"
