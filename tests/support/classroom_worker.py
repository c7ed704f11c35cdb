"""A worker process for the tests of students. It stands in for both the model and the student's encoder.

A text like "17 easy" names a point near one of three centres, which is its embedding. The model's label is the centre
that the point came from, so a student can learn all but the borders. A text like "17 random" gets any label.

If a file `hang_on` lies in a model's folder, its worker hangs on the text in that file, and first creates `hung`.
Each worker appends the texts that it has answered to `answered` in that folder.
"""

import sys
import time
import zlib

import numpy as np

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Answer
from batchrun.jobs.workers import worker
from batchrun.jobs.workers.protocol import Hello
from benchmarks.stand_in_worker import StandInEngine

CHOICES = ["red", "green", "blue"]


def point_and_label(text):
    random = np.random.default_rng(zlib.crc32(text.encode()))
    label = int(random.choice(3, p=[0.55, 0.35, 0.1]))
    point = 2.6 * np.eye(3, 4)[label] + random.normal(size=4)
    return point, int(random.integers(3)) if text.endswith("random") else label


class ClassroomEngine(StandInEngine):
    @classmethod
    def load(cls, greet, notify):
        engine = cls()
        engine.folder = greet(Hello("fp32")).load_config.checkpoint.folder
        hang_on = engine.folder / "hang_on"
        engine.hang_on = hang_on.read_text() if hang_on.exists() else None
        return engine

    def step(self):
        texts = [query.main_text for _, query in self.waiting[: self.batch_size]]
        if self.hang_on in texts:
            (self.folder / "hung").touch()
            time.sleep(999)
        with (self.folder / "answered").open("a") as file:
            file.write("".join(f"{text}\n" for text in texts))
        return super().step()

    def answer(self, query):
        point, label = point_and_label(query.main_text)
        if query.kind == "embedding":
            return Answer(5, 0, 1, "full", embedding=point.tolist())
        if not query.choices:
            return super().answer(query)
        if query.main_text.endswith("long"):
            return RowError(ErrorCode.TOO_LONG, "document", "it is too long")
        probabilities = np.eye(3)[label] * 0.7 + 0.1
        is_plain = query.settings.rotations == 1 and query.question == "rotated"
        if is_plain:  # Without its rotations, this question is answered from the point alone.
            probabilities = np.exp(point[:3]) / np.exp(point[:3]).sum()
        best = int(probabilities.argmax())
        columns = {"choice": query.choices[best], "choice_index": best, "probabilities": probabilities.tolist()}
        return Answer(20, 0, 1, "cached", mass=1.0, **columns)


if __name__ == "__main__":
    worker.main(int(sys.argv[1]), ClassroomEngine.load)
