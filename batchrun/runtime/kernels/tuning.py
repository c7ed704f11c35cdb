"""Lets a GPU choose among ways of doing the same work, by timing them once and remembering the fastest."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import xxhash
from torch import Tensor

_ROUNDS = 4
_CALLS_PER_ROUND = 4

Work = Callable[[], Tensor]


def seconds_of(work: Work) -> float:
    """Return the time of the fastest of several rounds. The first round also compiles the kernels."""
    durations = []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        for _ in range(_CALLS_PER_ROUND):
            output = work()
        output.flatten()[0].item()  # Reading a value waits for the device.
        durations.append(time.perf_counter() - started)
    return min(durations)


class Tuner:
    """Makes the choices for one kind of card, and keeps each in a file of its own.

    A stored choice stands, so later runs use the same kernels and round alike. Workers that start together may differ.
    """

    def __init__(self, folder: Path, card_name: str) -> None:
        """`card_name` names the card, and every version on which the speed of a kernel depends."""
        self._folder = folder
        self._card_name = card_name

    def fastest(self, task: str, candidates: Mapping[str, Work]) -> str:
        """Return the name of the candidate that does a task fastest."""
        if len(candidates) == 1:
            return next(iter(candidates))
        question = "\n".join([self._card_name, task, *candidates])
        path = self._folder / xxhash.xxh3_128_hexdigest(question.encode())
        stored = _stored_choice(path)
        if stored in candidates:
            return stored

        seconds = {name: _seconds_unless_failing(work) for name, work in candidates.items()}
        choice = min(seconds, key=seconds.__getitem__)
        if seconds[choice] == math.inf:  # Nothing ran, as on a node without a compiler, so nothing was learnt.
            return choice
        with contextlib.suppress(OSError):  # Without a cache, the next run times them again.
            self._folder.mkdir(parents=True, exist_ok=True)
            if _stored_choice(path) not in candidates:  # Another worker may have chosen in the meantime.
                path.write_text(choice)
        stored = _stored_choice(path)
        return stored if stored in candidates else choice


def _stored_choice(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _seconds_unless_failing(work: Work) -> float:
    try:
        return seconds_of(work)
    except Exception:  # Triton has exception types of its own, as for a kernel that needs too much shared memory.
        return math.inf
