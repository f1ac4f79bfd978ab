"""The weights store as a bucket. A revision is there once its chain is, which is written last.

Most revisions are only a difference. The folders on this machine are copies, which uploads are
unpacked against; one that is missing is fetched as a node would fetch it.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from rollpool.common.weights.bucket import Listed, ObjectBucket
from rollpool.common.weights.fetching import fetch, read_manifest, read_object
from rollpool.common.weights.manifest import (
    CHAINS,
    DIGEST,
    WHOLES,
    Chain,
    Link,
    Manifest,
    chain_key,
    decode_chain,
    whole_key,
)
from rollpool.common.weights.tensor_file import DamagedWeights
from rollpool.pool_manager.weights import chains
from rollpool.pool_manager.weights.folders import read_whole
from rollpool.pool_manager.weights.objects import sync
from rollpool.pool_manager.weights.store import WeightsStore


class BucketStore(WeightsStore):
    # Not a folder's, so that one that is copied into a bucket is refused, not taken for empty.
    format_version = "2"
    is_cache = True

    def __init__(self, url: str, cache: Path) -> None:
        self._bucket = ObjectBucket(url)
        # A folder of its own, since anything in it may be deleted.
        name = hashlib.sha256(self._bucket.location.encode()).hexdigest()[:16]
        super().__init__(cache / f"bucket-{name}", self._bucket)

    def digests(self) -> set[str]:
        return set(filter(DIGEST.fullmatch, self._bucket.list(CHAINS)))

    def has(self, digest: str) -> bool:
        try:
            self._bucket.describe(chain_key(digest))
        except FileNotFoundError:
            return False
        return True

    def describe(self, digest: str) -> Listed:
        written_at = self._bucket.describe(chain_key(digest)).written_at
        try:
            return Listed(read_manifest(self._bucket, digest).size_bytes, written_at)
        except DamagedWeights:  # it can still be listed, and cleared
            return Listed(0, written_at)

    def local(self, digest: str) -> Path:
        if path := self.folders.held(digest):
            return path
        manifest = read_manifest(self._bucket, digest)
        with self.folders.stage() as stage:
            fetch(self._bucket, manifest, stage, self.folders.held)
            for file in stage.iterdir():
                sync(file)
            return self.folders.commit(stage, manifest)

    def read(self, key: str, offset: int = 0) -> Iterator[bytes]:
        try:
            yield from self._bucket.read(key, offset)
        except FileNotFoundError:
            # A node asks for these when their chain has failed it, and a copy here saves it.
            kind, _, digest = key.partition("/")
            if kind != WHOLES or not (path := self.folders.held(digest)):
                raise
            yield from read_whole(path, offset)

    def _follow(self, link: Link, manifest: Manifest) -> Chain:
        try:
            earlier = decode_chain(read_object(self._bucket, chain_key(link.digest)), link.digest)
        except (FileNotFoundError, DamagedWeights):
            return Chain((link,))
        return chains.extended(earlier, link, manifest.size_bytes)

    def _keep(self, stage: Path, manifest: Manifest, chain: Chain) -> None:
        if not chain.whole_after:
            self._bucket.write(whole_key(manifest.digest), read_whole(stage), manifest.size_bytes)
        super()._keep(stage, manifest, chain)
