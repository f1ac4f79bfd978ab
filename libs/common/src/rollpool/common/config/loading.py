"""Loads a config whole or not at all. Every failure is a RollpoolError that names the file."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from rollpool.common.config.document import Unreadable, parse_document, read_document
from rollpool.common.config.problems import describe
from rollpool.common.config.schema import (
    BucketConfig,
    BucketsFile,
    ConfigFile,
    ModelConfig,
    Section,
    model_key,
)
from rollpool.common.errors import invalid
from rollpool.common.limits import Limits

REASON = "INVALID_CONFIG"
_UNLISTED = ModelConfig(name="unlisted")


@dataclass(frozen=True)
class Config:
    """Two configs are equal when their settings are, wherever they were read from."""

    models: tuple[ModelConfig, ...] = ()
    limits: Limits = field(default_factory=Limits)

    def for_model(self, name: str) -> ModelConfig:
        """The model's entry, or the defaults if it has none."""
        key = model_key(name)
        for model in self.models:
            if model_key(model.name) == key:
                return model
        return _UNLISTED.model_copy(update={"name": name, "engine_args": []})

    def to_json(self) -> str:
        """The settings that differ from the defaults, with buckets files inlined."""
        limits = dataclasses.asdict(self.limits).items() - dataclasses.asdict(Limits()).items()
        models = [model.model_dump(mode="json", exclude_defaults=True) for model in self.models]
        return json.dumps({"models": models, "limits": dict(limits)}, sort_keys=True)

    @classmethod
    def from_json(cls, text: str) -> Config:
        """The inverse of `to_json`. It reads no file, and empty text gives the defaults."""
        with _blaming("config", ConfigFile):
            config = _config(parse_document(text))
            if any(model.routing.buckets_file for model in config.models):
                raise Unreadable("buckets_file works only in a config that is itself a file")
        return config


def load_config(path: Path | None) -> Config:
    if path is None:
        return Config()
    with _blaming(str(path), ConfigFile):
        config = _config(read_document(path))
    models = []
    for index, model in enumerate(config.models):
        if model.routing.buckets_file:
            file = path.parent / model.routing.buckets_file
            buckets = _load_buckets(file, f"{file} (models[{index}].routing.buckets_file)")
            routing = model.routing.model_copy(update={"buckets": buckets, "buckets_file": None})
            model = model.model_copy(update={"routing": routing})
        models.append(model)
    return Config(tuple(models), config.limits)


def _config(document: object) -> Config:
    checked = ConfigFile.model_validate({} if document is None else document)
    return Config(checked.models, Limits(**checked.limits.model_dump()))


def _load_buckets(path: Path, name: str) -> tuple[BucketConfig, ...]:
    with _blaming(name, BucketsFile):
        document = read_document(path)
        if isinstance(document, list):
            document = {"buckets": document}
        return BucketsFile.model_validate(document).buckets


@contextmanager
def _blaming(source: str, root: type[Section]) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        raise invalid(f"{source}: {error}", REASON) from None
    except ValidationError as error:
        raise invalid(f"{source}: {describe(error, root)}".replace(" \n", "\n"), REASON) from None
