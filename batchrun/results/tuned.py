"""Reads what `batchrun tune` saved beside the task that an output was run with: its metrics and its predictions."""

from collections import defaultdict
from collections.abc import Collection

import msgspec
import numpy as np
import pyarrow as pa

from batchrun.core.errors import Refusal
from batchrun.core.settings.table import options_in
from batchrun.jobs import console
from batchrun.jobs.plan import MODEL_IDENTITY_PIN
from batchrun.jobs.resume.model_identity import digest_for_probes
from batchrun.quality.decisions import Probabilities
from batchrun.quality.graded import Decisions, GradedQuestion, GradedQuestions, count_of
from batchrun.quality.tuning import HeldOut, Tuning, digest_of_task, tuning_file
from batchrun.results.results import Results


def tuning_of(results: Results) -> Tuning | None:
    """Return the summary that `batchrun tune` saved beside the task file, or None if it is missing or out of date."""
    from batchrun.tasks.syntax import read_file  # Imported late, because it loads yaml.

    task = results.runs[-1].job.task if results.runs else None
    if task is None:
        return None
    path = tuning_file(task)
    if not path.exists():
        return None
    try:
        tuning = msgspec.json.decode(path.read_bytes(), type=Tuning)
        # A summary without a digest cannot be checked against the task, so it is accepted.
        if tuning.task_digest in (None, digest_of_task(read_file(task))):
            return tuning
        cause = "it is of other questions than the task now has"
    except (OSError, msgspec.DecodeError, Refusal) as error:
        cause = str(error)
    console.warn(f"{path} is not used: {cause}")
    return None


def add_held_out(
    results: Results, questions: GradedQuestions, only: Collection[str | None] | None = None
) -> list[str | None]:
    """Add the predictions that `tune` made for its gold rows to `questions`. Return the ids of those that got any.

    `only` names the questions to consider, if not all.
    """
    tuning = tuning_of(results)
    if tuning is None:
        return []
    request_flags = {option.name for option in options_in("request")} - {"gold_as"}
    has_other_prompts = not request_flags.isdisjoint(results.runs[-1].job.given)
    model = digest_for_probes(results.folder.pinned(MODEL_IDENTITY_PIN) or {})
    question_ids = []
    for compared in tuning.questions:
        held_out = compared.held_out
        if held_out is None or (only is not None and compared.id not in only):
            continue
        if has_other_prompts or held_out.model not in (None, model):
            console.warn(
                f"the gold rows of `tune` are not used for '{compared.id}': the run had other flags or weights"
            )
            continue
        if results.students.cohorts_of([compared.id]):
            console.warn(
                f"the gold rows of `tune` are not used for '{compared.id}': a student has answered its rows too"
            )
            continue
        question = questions.get(compared.id, GradedQuestion())
        if held_out.is_of_probe:  # The rows that a probe was fitted on are never graded, so none counts twice.
            question.decisions += _blocks_of(compared.id, held_out)
        elif len(held_out.gold) > count_of(question.part(is_from_review=False).decisions):
            question.decisions = _blocks_of(compared.id, held_out)  # The output may hold some of the same rows.
        else:
            continue
        questions[compared.id] = question
        question_ids.append(compared.id)
    return question_ids


def _blocks_of(question_id: str | None, held_out: HeldOut) -> list[Decisions]:
    """Return the predictions as graded decisions, in a block for each number of options."""
    rows_by_width = defaultdict(list)
    for row, probabilities in enumerate(held_out.probabilities):
        rows_by_width[len(probabilities)].append(row)
    blocks = []
    for width, rows in rows_by_width.items():
        values = np.array([held_out.probabilities[row] for row in rows])
        block = Decisions(
            question_id=question_id,
            rows=pa.table({"id": [f"gold row {row} of tune" for row in rows]}),
            option_sets=pa.array([[str(option) for option in range(width)]]),
            option_set_of_row=np.zeros(len(rows), int),
            probabilities=Probabilities(values, held_out.is_multi_label),
            gold=np.array([held_out.gold[row] for row in rows]),
            weights=np.array(held_out.weights)[rows] if held_out.weights else None,
        )
        blocks.append(block)
    return blocks
