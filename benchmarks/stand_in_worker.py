"""A worker whose engine answers at once with a hash of the query, so that only the job layer does any work."""

import sys
from collections.abc import Callable

from batchrun.core.requests import Answer, Outcome, Query, content_hash
from batchrun.jobs.workers import worker
from batchrun.jobs.workers.protocol import Hello, Load


class StandInEngine:
    batch_size = 64

    def __init__(self) -> None:
        self.waiting: list[tuple[int, Query]] = []
        self.numerics = {"device": "stand-in"}

    @classmethod
    def load(cls, greet: Callable[[Hello], Load], notify: Callable[[str], None]) -> "StandInEngine":
        greet(Hello("fp32"))
        return cls()

    @property
    def is_idle(self) -> bool:
        return not self.waiting

    @property
    def wants_more(self) -> bool:
        return len(self.waiting) < 4 * self.batch_size

    def submit(self, ticket: int, key: tuple[str, str | None], query: Query) -> None:
        self.waiting.append((ticket, query))

    def step(self) -> list[tuple[int, Outcome]]:
        batch, self.waiting = self.waiting[: self.batch_size], self.waiting[self.batch_size :]
        return [(ticket, self.answer(query)) for ticket, query in batch]

    def answer(self, query: Query) -> Outcome:
        text = content_hash(query)
        if query.choices:
            weights = [1 + int(text[at % 32 * 2 :][:2], 16) for at in range(len(query.choices))]
            total, best = sum(weights), weights.index(max(weights))
            chosen = {"choice": query.choices[best], "choice_index": best, "mass": 1.0}
            return Answer(20, 0, 1, "cached", probabilities=[each / total for each in weights], **chosen)
        return Answer(20, 0, 1, "cached", 16, text, token_ids=list(text[:16].encode()), finish_reason="length")


if __name__ == "__main__":
    worker.main(int(sys.argv[1]), StandInEngine.load)
