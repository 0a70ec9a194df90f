"""What cached values are found by. Whatever can change the values has to be a field of one of these two types."""

from typing import NamedTuple


class CacheScope(NamedTuple):
    """What holds for a whole sequence. Sequences share cached values only if their scopes are equal.

    Names on disk are made from its `repr`, which therefore has to show every field whole, alike in every process.
    """

    # The client's `cache_salt`.
    salt: str | None = None
    # With prefix caching off, this is the request's arrival number, so that only its own sequences share.
    private_to: int | None = None
    # The digest of its LoRA adapter's content.
    adapter: bytes | None = None


class BlockKey(NamedTuple):
    """Names a prefix by its last block and by all that comes before that block.

    A dictionary compares whole keys, so colliding hashes cost time but cannot give a wrong block.
    """

    # The prefix id of the blocks before this one or, for a sequence's first block, its scope.
    parent: int | CacheScope
    # The bytes of the block's token ids. There are fewer if the prefix ends within the block.
    tokens: bytes
    # For each tile of an image that starts among those tokens, its place and its key.
    images: bytes = b""
