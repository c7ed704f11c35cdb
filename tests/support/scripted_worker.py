"""A stand-in worker whose samples are spelt out in the request's document, as a JSON list."""

import json
import sys

from batchrun.core.requests import Answer
from batchrun.jobs.workers import worker
from benchmarks.stand_in_worker import StandInEngine


class ScriptedEngine(StandInEngine):
    def answer(self, query):
        """Each item is a text. One that ends in dots was cut, and what stands before a bar is its thought."""
        if query.choices or not (query.document or "").startswith("["):
            return super().answer(query)
        samples = []
        thoughts = []
        for script in json.loads(query.document):
            thought, _, text = script.rpartition("|")
            samples.append({"text": text, "token_ids": [1], "finish_reason": "length" if text[-1] == "." else "stop"})
            thoughts.append(thought or None)
        answer = Answer(20, 0, 1, "cached", len(samples), reasoning=thoughts[0], **samples[0])
        if len(samples) > 1:
            answer.samples = samples
            answer.sample_reasonings = thoughts if any(thoughts) else None
        return answer


if __name__ == "__main__":
    worker.main(int(sys.argv[1]), ScriptedEngine.load)
