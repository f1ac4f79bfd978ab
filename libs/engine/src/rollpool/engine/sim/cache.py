"""A bounded prefix cache that, like vLLM's, does not know when the weights have changed."""

from collections import OrderedDict

from rollpool.engine.sequence import Sequence

BLOCK_TOKENS = 16


class PrefixCache:
    def __init__(self, capacity_tokens: int) -> None:
        self._capacity_blocks = capacity_tokens // BLOCK_TOKENS
        # The fingerprint of the weights that computed each block; least recently used first.
        self._blocks: OrderedDict[int, int] = OrderedDict()

    def share(self, sequence: Sequence, tokens: list[int], weights: int) -> tuple[int, set[int]]:
        """Stores the blocks that are new. Gives how many tokens were there, and whose they are."""
        adapter = sequence.adapter
        key = hash((sequence.cache_salt, adapter and (adapter.name, adapter.path)))
        keys = [
            key := hash((key, *tokens[start : start + BLOCK_TOKENS]))
            for start in range(0, len(tokens), BLOCK_TOKENS)
        ]
        blocks = self._blocks
        found = [blocks[key] for key in keys if key in blocks]
        # A block is touched after those that follow it, so it is never evicted before them.
        for key in reversed(keys):
            blocks.setdefault(key, weights)
            blocks.move_to_end(key)
        while len(blocks) > self._capacity_blocks:
            blocks.popitem(last=False)
        return min(len(tokens), len(found) * BLOCK_TOKENS), set(found)

    def clear(self) -> None:
        self._blocks.clear()
