"""A worker whose engine answers at once with a hash of the query, so that only the job layer does any work."""

import sys
from collections.abc import Callable

from batchrun.core.requests import Answer, Outcome, Query, content_hash
from batchrun.jobs.workers import worker
from batchrun.jobs.workers.protocol import Hello, Load


class StandInEngine:
    """Has the interface of a real engine, and no model."""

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

    def submit(self, request_id: int, key: tuple[str, str | None], query: Query) -> None:
        self.waiting.append((request_id, query))

    def step(self) -> list[tuple[int, Outcome]]:
        batch = self.waiting[: self.batch_size]
        del self.waiting[: self.batch_size]
        return [(request_id, self.answer(query)) for request_id, query in batch]

    def answer(self, query: Query) -> Outcome:
        """Return the query's hash as a text, or let its bytes weigh the options."""
        digest = content_hash(query)
        # The four counts and words that every answer has: prompt tokens, reused tokens, layers and execution.
        answer = Answer(20, 0, 1, "cached")
        if query.choices:
            digest_bytes = bytes.fromhex(digest)
            weights = [1 + digest_bytes[option % 32] for option in range(len(query.choices))]
            total = sum(weights)
            answer.probabilities = [weight / total for weight in weights]
            answer.choice_index = weights.index(max(weights))
            answer.choice = query.choices[answer.choice_index]
            answer.mass = 1.0
        else:
            answer.generated_tokens = 16
            answer.text = digest
            answer.token_ids = list(digest[:16].encode())
            answer.finish_reason = "length"
        return answer


if __name__ == "__main__":
    worker.main(int(sys.argv[1]), StandInEngine.load)
