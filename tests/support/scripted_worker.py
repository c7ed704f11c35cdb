"""A stand-in worker whose samples are spelt out in the request's document, as a JSON list."""

import json
import sys

from batchrun.core.requests import Answer
from batchrun.jobs.workers import worker
from benchmarks.stand_in_worker import StandInEngine


class ScriptedEngine(StandInEngine):
    def answer(self, query):
        """Return a sample for each text in the list.

        What stands before a "|" is the sample's reasoning. A text that ends in a dot was cut at the token limit.
        """
        is_scripted = (query.document or "").startswith("[")
        if query.choices or not is_scripted:
            return super().answer(query)
        samples = []
        reasonings = []
        for script in json.loads(query.document):
            reasoning, _, text = script.rpartition("|")
            finish_reason = "length" if text.endswith(".") else "stop"
            samples.append({"text": text, "token_ids": [1], "finish_reason": finish_reason})
            reasonings.append(reasoning or None)
        answer = Answer(
            prompt_tokens=20,
            reused_tokens=0,
            executed_layers=1,
            execution="cached",
            generated_tokens=len(samples),
            reasoning=reasonings[0],
            **samples[0],
        )
        if len(samples) > 1:
            answer.samples = samples
            answer.sample_reasonings = reasonings if any(reasonings) else None
        return answer


if __name__ == "__main__":
    worker.main(int(sys.argv[1]), ScriptedEngine.load)
