"""A shard is a range of 32-bit hashes, so that shards of different splits nest and overlap in a known way."""

import re
from dataclasses import dataclass
from itertools import groupby

_HASHES = 1 << 32
MAX_SHARDS = 1 << 20
_TAG = re.compile(r"-(\d+)of(\d+)(?:by([0-9a-f]+))?[-.]")


@dataclass(frozen=True)
class Shard:
    index: int
    count: int
    # A digest of the manifest's requests, since an edit can move a row between shards. Empty for a whole job.
    basis: str = ""

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
        if match is None or not int(match[1]) < int(match[2]) <= MAX_SHARDS:
            raise ValueError(f"{text!r} is not like 0/8: give I/N, with I from 0 to N-1 and N up to {MAX_SHARDS}")
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    @property
    def hashes(self) -> range:
        return range(self.index * _HASHES // self.count, (self.index + 1) * _HASHES // self.count)

    @property
    def tag(self) -> str:
        """Goes into the names of this shard's files."""
        return f"{self.index}of{self.count}" + (f"by{self.basis}" if self.basis else "")

    def overlaps(self, other: "Shard") -> bool:
        ours, theirs = self.hashes, other.hashes
        return self.basis != other.basis or (ours.start < theirs.stop and theirs.start < ours.stop)

    def concerns(self, file_name: str) -> bool:
        """False only if the name shows that the file is about other shards' rows alone."""
        match = _TAG.search(file_name)
        return match is None or self.overlaps(Shard(int(match[1]), int(match[2]), match[3] or ""))


WHOLE = Shard(0, 1)


def as_ranges(numbers: list[int]) -> str:
    """Ascending numbers as SLURM writes them: 0-3,7."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
