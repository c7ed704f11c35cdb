"""One pass over a manifest, kept as a few dozen bytes a request: enough to plan a run and to find each record."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from batchrun.errors import ErrorCode, JobError, Refusal, RowError
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.record import Place
from batchrun.requests import Request, key_digest, metadata_digest, request_digest

ENTRY = np.dtype(
    [
        *[("key", "S16"), ("request", "S16"), ("metadata", "S8")],
        *[("line", "<i8"), ("position", "<i8"), ("offset", "<i8"), ("is_bad", "?")],
    ]
)
_pack = struct.Struct("<16s16s8sqqq?").pack


@dataclass(frozen=True)
class ManifestIndex:
    """`entries` has one ENTRY per request, in the manifest's order. A request's number is its place there."""

    manifest: Manifest
    entries: np.ndarray
    digest: str

    def requests(self, numbers: np.ndarray) -> Iterator[tuple[int, Request]]:
        """Reads the requests with these numbers again, in order."""
        wanted = np.zeros(len(self.entries), bool)
        wanted[numbers] = True
        positions = self.entries["position"]
        firsts = np.searchsorted(positions, np.unique(positions[numbers]))
        places = (Place(*self.entries[["line", "position", "offset"]][first].item()) for first in firsts)
        for first, (place, requests) in zip(firsts.tolist(), self.manifest.records(places), strict=False):
            if _entries(place, requests) != self.entries[first : first + len(requests)].tobytes():
                raise JobError(
                    f"{requests[0].origin} or its document changed during the run; run the same command again"
                )
            for number, request in enumerate(requests, first):
                if wanted[number]:
                    yield number, request


def scan(manifest: Manifest) -> ManifestIndex:
    """Refuses a manifest with no readable record, or with a repeated key."""
    digest = manifest.digest()
    packed = bytearray()
    first_unreadable, any_readable = None, False
    for place, requests in manifest.records():
        packed += _entries(place, requests)
        if not any_readable:
            query = requests[0].query
            if isinstance(query, RowError) and query.code == ErrorCode.UNREADABLE_LINE:
                first_unreadable = first_unreadable or query.describe(requests[0].origin)
            else:
                any_readable = True
    if not any_readable:
        if first_unreadable:
            raise Refusal(f"manifest {manifest.path} is neither JSON Lines nor Arrow ({first_unreadable})")
        raise Refusal(f"manifest {manifest.path} has no requests")
    index = ManifestIndex(manifest, np.frombuffer(packed, ENTRY), digest)
    _refuse_repeats(index)
    return index


def _entries(place: Place, requests: list[Request]) -> bytes:
    return b"".join(
        [
            _pack(
                key_digest(request.id, request.question_id),
                request_digest(request.request_hash),
                metadata_digest(request.metadata),
                *place,
                isinstance(request.query, RowError),
            )
            for request in requests
        ]
    )


def _refuse_repeats(index: ManifestIndex) -> None:
    order = np.argsort(index.entries["key"], kind="stable")
    keys = index.entries["key"][order]
    repeats = np.flatnonzero(keys[1:] == keys[:-1])
    if len(repeats):
        earliest = repeats[order[repeats + 1].argmin()]
        first, second = (request for _, request in index.requests(order[earliest : earliest + 2]))
        question = "" if first.question_id is None else f" with question id {first.question_id!r}"
        more = f" ({len(repeats) - 1} more repeats follow)" if len(repeats) > 1 else ""
        raise Refusal(
            f"the id {first.id!r}{question} is in both {first.origin} and {second.origin}{more}; ids must be unique"
        )
