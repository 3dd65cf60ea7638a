"""A store's list of all that it holds, by which it is verified, published and repaired."""

from __future__ import annotations

from dataclasses import dataclass, field

from pipeline.cache.cache import Cache

INVENTORY = "inventory.json"

Shards = dict[str, list[int]]
"""The size and the digest of each variable's shard in one partition."""


@dataclass
class Inventory:
    """It is kept in columns, which take a fifth of the memory of a record for each of millions of shards."""

    fingerprints: list[str] = field(default_factory=list)
    """The fingerprint of each partition."""
    sizes: dict[str, list[int]] = field(default_factory=dict)
    """For each variable, the size of its shard in each partition."""
    digests: dict[str, list[int]] = field(default_factory=dict)
    objects: dict[str, list[int]] = field(default_factory=dict)
    """The size and the checksum of every object of the group that is no shard."""

    @classmethod
    def of(cls, cache: Cache, folder: str) -> Inventory | None:
        record = cache.get(f"{folder}/{INVENTORY}")
        return None if record is None else cls(**record)

    def add(self, fingerprint: str, shards: Shards) -> None:
        """The next partition."""
        self.fingerprints.append(fingerprint)
        for name, (size, digest) in shards.items():
            self.sizes.setdefault(name, []).append(size)
            self.digests.setdefault(name, []).append(digest)

    def shards(self, number: int) -> Shards:
        return {name: [sizes[number], self.digests[name][number]] for name, sizes in self.sizes.items()}

    @property
    def bytes(self) -> int:
        return sum(map(sum, self.sizes.values())) + sum(size for size, _ in self.objects.values())
