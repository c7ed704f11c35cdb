"""A worker process that needs no model, for timing and testing everything in a job other than inference.

Its engine answers at once, with a result that is derived from a hash of the query.
"""

import sys
from collections.abc import Callable

from batchrun.core.requests import Answer, Outcome, Query, content_hash
from batchrun.jobs.workers import worker
from batchrun.jobs.workers.protocol import Hello, Load


class StandInEngine:
    """Implements the interface of a real engine without a model.

    scale.py copies the text of `answer` into older revisions, so that method must stay last and self-contained.
    """

    batch_size = 64

    def __init__(self) -> None:
        self.waiting: list[tuple[int, Query]] = []
        self.numerics = {"device": "stand-in"}

    @classmethod
    def load(cls, greet: Callable[[Hello], Load], notify: Callable[[str], None]) -> "StandInEngine":
        """Do the start-up handshake with the main process, but ignore its reply, which names the model to load."""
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
        """Answer from the query's hash. Its bytes set the probabilities of any choices, or else it is the text."""
        digest = content_hash(query)
        # These are dummy values for the required fields: prompt_tokens, reused_tokens, executed_layers and execution.
        answer = Answer(20, 0, 1, "cached")
        if query.choices:
            digest_bytes = bytes.fromhex(digest)
            # The hash has 32 bytes, which repeat if there are more choices. Adding 1 keeps every weight positive.
            weights = [1 + digest_bytes[option % 32] for option in range(len(query.choices))]
            total = sum(weights)
            answer.probabilities = [weight / total for weight in weights]
            answer.choice_index = weights.index(max(weights))
            answer.choice = query.choices[answer.choice_index]
            answer.mass = 1.0  # This is the share of the model's probability that falls on the choices.
        else:
            answer.generated_tokens = 16
            answer.text = digest
            answer.token_ids = list(digest[:16].encode())
            answer.finish_reason = "length"
        return answer


if __name__ == "__main__":
    connection_fd = int(sys.argv[1])
    worker.main(connection_fd, StandInEngine.load)
