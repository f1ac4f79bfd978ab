"""Stored weights are given up only after nothing has named or needed them for a whole grace."""

from __future__ import annotations

from collections.abc import Set

from rollpool.pool_manager.core.state import State

# Longer than a node may be silent, so it covers every report that is still on its way.
UNUSED_GRACE_S = 15.0


class Retention:
    """Lives for one takeover, so that an outage never counts toward the grace."""

    def __init__(self) -> None:
        self._unused_since: dict[str, float] = {}

    def removable(self, state: State, stored: Set[str], now: float) -> set[str]:
        used = {each.digest for job in state.jobs.values() for each in job.revisions}
        for agent in state.agents.values():
            if agent.alive and not agent.agent_id:
                return set()  # it has yet to reconnect, and may need anything
            for report in agent.reports.values():
                used.update(report.needed_digests, report.digests)
        self._unused_since = {key: self._unused_since.get(key, now) for key in stored - used}
        return {key for key, since in self._unused_since.items() if now - since >= UNUSED_GRACE_S}
