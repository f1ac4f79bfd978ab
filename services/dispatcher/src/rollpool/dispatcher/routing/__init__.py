"""Decides whether a sequence may go, and to which replica. It does no I/O and reads no clock."""

from rollpool.common.config import Stage
from rollpool.dispatcher.routing.buckets import Bucket
from rollpool.dispatcher.routing.router import Choice, Router
from rollpool.dispatcher.routing.target import Demand, Target

__all__ = ["Bucket", "Choice", "Demand", "Router", "Stage", "Target"]
