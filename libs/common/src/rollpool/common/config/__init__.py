"""The operator's config. Every setting has a default, and a bad file names its key and cause."""

from rollpool.common.config.loading import Config, load_config
from rollpool.common.config.schema import (
    AdmissionConfig,
    BucketConfig,
    ModelConfig,
    PolicyKind,
    RoutingConfig,
    Stage,
)

__all__ = [
    "AdmissionConfig",
    "BucketConfig",
    "Config",
    "ModelConfig",
    "PolicyKind",
    "RoutingConfig",
    "Stage",
    "load_config",
]
