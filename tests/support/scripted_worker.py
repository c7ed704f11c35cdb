"""A worker process for tests, which has no model and returns the completions that the request's document lists.

For example, the document `["because|yes", "no"]` gives two samples: "yes" with the reasoning "because", and "no".
"""

import json
import sys

from batchrun.core.requests import Answer
from batchrun.jobs.workers import worker
from benchmarks.stand_in_worker import StandInEngine


class ScriptedEngine(StandInEngine):
    def answer(self, query):
        """Return an answer with one sample for each text in the document's JSON list.

        Anything before a "|" is the sample's reasoning. A text that ends in a dot is reported as having hit the token
        limit. Multiple-choice queries, and documents that are not lists, get the base class's answer.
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
    connection_descriptor = int(sys.argv[1])
    worker.main(connection_descriptor, ScriptedEngine.load)
