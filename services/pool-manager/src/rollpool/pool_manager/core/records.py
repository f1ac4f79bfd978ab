"""What outlives the process: the deployment, and each job, pool, node and ended job.

Nothing here changes by the second. Leases and holds store their length and not their end, because
a pool-manager that takes over starts each of them afresh.
"""

from __future__ import annotations

from typing import TypeAlias

from msgspec import Struct, field

from rollpool.v1 import resources_pb2 as pb

Mode: TypeAlias = pb.ReplicaMode.ValueType
MODES = (pb.REPLICA_MODE_PLAIN, pb.REPLICA_MODE_PREFILL, pb.REPLICA_MODE_DECODE)


class Deployment(Struct, frozen=True):
    """The pool-managers of one Redis, for as long as any of them or Redis remembers the state."""

    uid: str = ""  # marks its weights in the store; empty until a leader has chosen it
    created_at: float = 0.0
    pins_lost_at: float = 0.0  # when it last found that Redis may have lost writes
    # For the last few takeovers, the stamp of the state that was found and the one that followed.
    # Whatever was written under a stamp between the two is not in this state.
    gaps: tuple[tuple[int, int], ...] = ()


class ModelFacts(Struct, frozen=True):
    """What a base model's config.json says."""

    name: str
    commit: str
    vocab_size: int
    max_context: int
    tied: bool
    routed_expert_bytes: int = 0  # for each token; 0 if it has no experts


class Colocation(Struct, frozen=True):
    node: str
    devices: tuple[int, ...]


class Spec(Struct, frozen=True):
    """What a job asks for, with the defaults filled in. Zero leaves a number to the pool."""

    base_model: str
    tuning: pb.Tuning.ValueType
    replicas: tuple[int, int, int]  # in the order of MODES
    gpus_per_replica: int
    max_context: int
    max_lora_rank: int
    logprobs: pb.LogprobsMode.ValueType
    colocate: Colocation | None
    keep_revisions: int
    lease_s: float
    mix_gpu_products: bool
    routed_experts: bool = False


class Revision(Struct, frozen=True):
    name: str
    number: int
    created_at: float
    digest: str = ""
    path: str = ""
    size_bytes: int = 0
    keep: bool = False
    moved_from: str = ""  # recognises a repeated publish whose folder is gone
    upload_id: str = ""  # does the same for an upload, which ends with its publish
    sent_bytes: int = 0
    difference_bytes: int = 0
    send_s: float = 0.0
    store_s: float = 0.0
    skipped_numbers: int = 0  # those below its own that did not lead to it


class Job(Struct):
    job_id: str
    uid: str
    pool_id: str
    created_at: float
    first_spec: Spec  # what a repeated CreateJob is compared with
    spec: Spec
    model: ModelFacts | None
    revisions: list[Revision]  # oldest first; starts with the base
    owner: str = ""  # the name of the caller that created it; empty where there are no tokens
    last_number: int = 0
    rewinds: int = 0
    holds: dict[str, float] = field(default_factory=dict)  # each hold's length, by its id
    resumes: int = 0
    resume_ids: tuple[str, ...] = ()  # of the last few resumes, oldest first
    # The numbers of revisions that have gone, by page and name. See `revisions.forget`.
    retired: dict[int, dict[str, int]] = field(default_factory=dict)


class Sizes(Struct, frozen=True):
    """The settings of a pool that a restart of its engines can raise. See `growth`."""

    start_context: int
    max_context: int
    max_lora_rank: int


class Replica(Struct):
    """A replica that is wanted. Its node never changes, but a pod that has crashed is none."""

    replica_id: str
    mode: Mode
    colocated: bool
    node: str = ""
    devices: tuple[int, ...] = ()
    engine_url: str = ""
    engine_args: tuple[str, ...] = ()
    draining: bool = False
    max_context: int = 0  # as its engine last said
    pod_product: str | None = None  # the GPU product that its pod asks for; None without a pod
    outgrown: Sizes | None = None  # what it was placed with, if its pool has changed that since


class Pool(Struct):
    pool_id: str
    base_model: str
    tuning: pb.Tuning.ValueType
    created_at: float
    model: ModelFacts | None  # None if the name could not be resolved
    gpus_per_replica: int
    start_context: int  # what its engines are told; 0 leaves it to them
    max_context: int
    vocab_size: int
    # An attached engine may change these two, but only until the pool is settled.
    logprobs: pb.LogprobsMode.ValueType
    max_lora_rank: int
    routed_experts: bool = False  # whether its engines trace them
    settled: bool = False  # a replica has been placed
    model_path: str = ""  # what its attached engines started with
    gpu_product: str = ""
    wanted: tuple[int, ...] = (0, 0, 0)  # in the order of MODES
    replicas: list[Replica] = field(default_factory=list)
    served: bool = False
    start_error: str = ""
    grown_from: Sizes | None = None  # what it had before, until larger engines have served
    growth_error: str = ""  # why it went back to that


class Device(Struct, frozen=True):
    index: int
    product: str
    memory_bytes: int


class Node(Struct):
    name: str
    address: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    devices: tuple[Device, ...] = ()
    drained: bool = False


class EndedJob(Struct, frozen=True):
    job_id: str
    uid: str
    pool_id: str
    base_model: str
    tuning: pb.Tuning.ValueType
    expired: bool
    ended_at: float
