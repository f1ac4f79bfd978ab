"""Where a sequence goes, among the replicas that may take it. One file for each kind."""

from rollpool.common.config import PolicyKind
from rollpool.dispatcher.routing.policies.cache_aware import CacheAware
from rollpool.dispatcher.routing.policies.load_based import LoadBased
from rollpool.dispatcher.routing.policies.policy import Policy
from rollpool.dispatcher.routing.policies.power_of_two import PowerOfTwo
from rollpool.dispatcher.routing.policies.random import Random
from rollpool.dispatcher.routing.policies.round_robin import RoundRobin
from rollpool.dispatcher.routing.policies.session_aware import SessionAware

POLICIES: dict[PolicyKind, type[Policy]] = {
    "round_robin": RoundRobin,
    "random": Random,
    "power_of_two": PowerOfTwo,
    "load_based": LoadBased,
    "session_aware": SessionAware,
    "cache_aware": CacheAware,
}

__all__ = ["POLICIES", "Policy"]
