"""Divides a job's rows among processes that run independently of each other.

Each row has a 32-bit hash, and a shard is a contiguous range of these hashes. That makes shards comparable even if the
number of shards changes between runs: for example, 0/2 is exactly 0/4 plus 1/4.
"""

import re
from dataclasses import dataclass

_NUM_HASHES = 1 << 32
MAX_SHARDS = 1 << 20
# Finds a `Shard.tag` in a file name, such as "-0of8." or "-0of8by1a2b-". It captures the index, count and basis.
_TAG = re.compile(r"-(\d+)of(\d+)(?:by([0-9a-f]+))?[-.]")


@dataclass(frozen=True)
class Shard:
    """Part `index` of a job that is split into `count` parts."""

    index: int
    count: int
    # A digest of all requests in the manifest (the job's input), or empty if the job is not split. Editing the manifest
    # can move a row to another shard, so two shards' ranges are only comparable if their digests are equal.
    basis: str = ""

    @classmethod
    def parse(cls, text: str) -> "Shard":
        """Parse a string like "0/8". Raises ValueError if it is not a valid shard."""
        match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
        if match:
            index, count = map(int, match.groups())
            if index < count <= MAX_SHARDS:
                return cls(index, count)
        raise ValueError(f"{text!r} is not like 0/8: give I/N, with I from 0 to N-1 and N up to {MAX_SHARDS}")

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    @property
    def hashes(self) -> range:
        """The hashes of the rows that belong to this shard."""
        start = self.index * _NUM_HASHES // self.count
        stop = (self.index + 1) * _NUM_HASHES // self.count
        return range(start, stop)

    @property
    def tag(self) -> str:
        """The label of this shard in the names of its files, such as "0of8" or "0of8by1a2b"."""
        tag = f"{self.index}of{self.count}"
        return f"{tag}by{self.basis}" if self.basis else tag

    def overlaps(self, other: "Shard") -> bool:
        """Return whether a row could belong to both shards."""
        if self.basis != other.basis:  # The manifests may differ, so any row may have moved.
            return True
        ours = self.hashes
        theirs = other.hashes
        return ours.start < theirs.stop and theirs.start < ours.stop

    def concerns(self, file_name: str) -> bool:
        """Return whether the named file could involve this shard's rows. A name without a shard's tag always could."""
        match = _TAG.search(file_name)
        if match is None:
            return True
        index, count, basis = match.groups(default="")
        return self.overlaps(Shard(int(index), int(count), basis))


WHOLE = Shard(0, 1)  # The only shard of a job that is not split.


def as_ranges(numbers: list[int]) -> str:
    """Format ascending numbers in SLURM's range syntax: [0, 1, 2, 3, 7] becomes "0-3,7"."""
    groups: list[list[int]] = []  # Each group is a run of consecutive numbers.
    for number in numbers:
        if groups and number == groups[-1][-1] + 1:
            groups[-1].append(number)
        else:
            groups.append([number])
    texts = []
    for group in groups:
        first = group[0]
        last = group[-1]
        texts.append(str(first) if first == last else f"{first}-{last}")
    return ",".join(texts)
