"""A job for the tests of students, whose workers are those of classroom_worker.py."""

import yaml

from benchmarks.stand_in import save_empty_model
from tests.support.classroom_worker import CHOICES, point_and_label
from tests.support.command import PYTHON_M, JobFolder
from tests.support.models import edit_json

CLASSROOM = [*PYTHON_M, "benchmarks.stand_in", "tests.support.classroom_worker"]
NUM_ROWS = 3000
QUESTION = {"question": "Which?", "choices": CHOICES, "scoring": "letter"}


def texts(count, start=0, kind="easy"):
    return [f"{number} {kind}" for number in range(start, start + count)]


class Classroom(JobFolder):
    """A job with a task, a large model and a small encoder."""

    def __init__(self, folder, documents=None, questions=None):
        super().__init__(folder, save_empty_model(folder / "model"), CLASSROOM)
        edit_json(self.model / "config.json", num_hidden_layers=100, hidden_size=8)
        self.encoder = save_empty_model(folder / "encoder")
        edit_json(self.encoder / "config.json", num_hidden_layers=1, hidden_size=8)
        (self.encoder / "modules.json").write_text('[{"type": "sentence_transformers.models.Pooling", "path": ""}]')
        self.task = folder / "task.yaml"
        self.ask(questions or {"q": QUESTION})
        self.write_texts(texts(NUM_ROWS) if documents is None else documents)

    def ask(self, questions):
        task = {"document": "{{ text }}", "student": str(self.encoder), "questions": questions}
        self.task.write_text(yaml.safe_dump(task))

    def write_texts(self, documents):
        self.text_of = {str(number): text for number, text in enumerate(documents)}
        self.write([{"id": number, "text": text} for number, text in self.text_of.items()])

    def arguments(self, *flags):
        return super().arguments("--task", self.task, *flags)

    def labels(self):
        """Return each row's label, and whether a student gave it."""
        return {key: (row["choice"], row["student"] is not None) for key, row in self.rows().items()}

    def pairs(self, question_id="q"):
        """Return each row's label, with the one that the model would give."""
        rows = [row for row in self.rows().values() if row["question_id"] == question_id and row["id"] in self.text_of]
        return [(row["choice"], CHOICES[point_and_label(self.text_of[row["id"]])[1]]) for row in rows]

    def agreement(self):
        pairs = self.pairs()
        return sum(label == of_model for label, of_model in pairs) / len(pairs)

    def take_answered(self, folder):
        """Return the texts that a model's workers have answered since the last call."""
        path = folder / "answered"
        answered = path.read_text().splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        return answered
