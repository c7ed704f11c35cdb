"""Divides a job's rows among processes that run independently of each other.

A shard is a range of 32-bit hashes, so that shards of different splits nest and overlap in a known way.
"""

import re
from dataclasses import dataclass

_NUM_HASHES = 1 << 32
MAX_SHARDS = 1 << 20
# Finds `Shard.tag` in a file's name.
_TAG = re.compile(r"-(\d+)of(\d+)(?:by([0-9a-f]+))?[-.]")


@dataclass(frozen=True)
class Shard:
    """Part `index` of a job that is split into `count` parts."""

    index: int
    count: int
    # A digest of the manifest's requests, since an edit can move a row between shards. Empty for a whole job.
    basis: str = ""

    @classmethod
    def parse(cls, text: str) -> "Shard":
        """Return the shard that a text like 0/8 names. Raises ValueError for any other text."""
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
        """The text that stands for this shard in the names of its files."""
        tag = f"{self.index}of{self.count}"
        return f"{tag}by{self.basis}" if self.basis else tag

    def overlaps(self, other: "Shard") -> bool:
        """Return whether a row could belong to both shards."""
        if self.basis != other.basis:
            return True
        ours = self.hashes
        theirs = other.hashes
        return ours.start < theirs.stop and theirs.start < ours.stop

    def concerns(self, file_name: str) -> bool:
        """Return False only if the name shows that the file is about other shards' rows alone."""
        match = _TAG.search(file_name)
        if match is None:
            return True
        index, count, basis = match.groups(default="")
        return self.overlaps(Shard(int(index), int(count), basis))


WHOLE = Shard(0, 1)


def as_ranges(numbers: list[int]) -> str:
    """Return ascending numbers as SLURM writes them, such as 0-3,7."""
    groups: list[list[int]] = []  # Each has consecutive numbers.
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
