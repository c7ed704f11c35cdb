"""Runs the model whose output a student reads: an encoder, a small language model, or the job's own, asked plainly."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from batchrun.checkpoints.checkpoint import Checkpoint
from batchrun.checkpoints.digests import model_digest
from batchrun.core.errors import Refusal
from batchrun.core.kinds import CLASSIFIER, EMBEDDING
from batchrun.core.requests import Answer, Outcome, Query, content_hash
from batchrun.core.settings.table import PLAIN_STUDENT, EngineOptions, Settings
from batchrun.core.strategy import Scorer, View
from batchrun.io.identity import Facts, Identity
from batchrun.jobs import console
from batchrun.jobs.cohorts import Cohort, StudentModel, stored_name
from batchrun.jobs.job import Job
from batchrun.jobs.model_workers import ModelWorkers
from batchrun.jobs.promises import is_single_choice
from batchrun.jobs.resume.model_identity import load_config_for
from batchrun.jobs.strategy.sample import with_scorer
from batchrun.jobs.workers.asking import ask_workers
from batchrun.jobs.workers.devices import DeviceAssignment, choose_devices
from batchrun.jobs.workers.pool import WorkerPool
from batchrun.jobs.workers.protocol import Load

_MEMORY_FRACTION = 0.1  # A small language model's KV cache takes this much, and leaves the rest to the job's model.
_COST_OF_UNKNOWN_SIZE = 0.05
_COST_WITHOUT_REASONING = 0.2
_WHOLE_TEXT = Settings(long="chunks")
_START_OF_TEXT = Settings(long="head")
_LIST_SCORER = Scorer("student", (View("list"),), returns_state=True)


class Reading(NamedTuple):
    """What the student's model made of one request."""

    features: np.ndarray
    prompt_tokens: int
    reused_tokens: int
    executed_layers: int


class StudentReader:
    """Turns requests into features. Requests about the same text share one embedding."""

    def __init__(self, job: Job, workers: ModelWorkers) -> None:
        self._job = job
        self._workers = workers
        self._own_pool: WorkerPool | None = None
        self._checkpoint: Checkpoint | None = None
        self._remembered: dict[str, Reading | None] = {}  # By the hash of the student's query.
        self.model = StudentModel("plain", PLAIN_STUDENT)
        self.load_seconds = 0.0
        self.reading_seconds = 0.0
        self.num_read = 0

    def close(self) -> None:
        if self._own_pool:
            self._own_pool.__exit__()

    def load(self, name: str, earlier: StudentModel | None) -> None:
        """Start the workers of the model with this name. It must equal any that students were fitted on `earlier`."""
        if name == PLAIN_STUDENT:
            return
        started = time.monotonic()
        options = EngineOptions(kernels=self._job.engine.kernels, memory_fraction=_MEMORY_FRACTION)
        own_job = Job((), model=name, revision=earlier.commit if earlier else None, engine=options)
        try:
            load_config = load_config_for(own_job, folder=None)
        except Refusal as refusal:
            raise Refusal(f"there is no student, since {refusal}; name one with --student") from refusal
        checkpoint = load_config.checkpoint
        digest = model_digest(checkpoint)
        if load_config.encoder_kind == CLASSIFIER:
            raise Refusal(f"--student {name} is a classifier; give an embedding model or a small language model")
        if earlier and earlier.digest != digest:
            raise Refusal(f"{name} has changed since this output's student was fitted; name another --student")

        console.say(f"loading {name} for the student")
        assignments = [_on_first_gpu(assignment) for assignment in choose_devices(self._job, lambda warning: None)]
        self._own_pool = WorkerPool(assignments, self._job.stall_timeout)
        native_precision = self._own_pool.start()
        precision = (earlier and earlier.precision) or checkpoint.precision_on(native_precision)
        load_config = replace(load_config, precision=precision)
        self._own_pool.start_loading(
            lambda assignment: Load(load_config, assignment.memory_sharers), lambda numerics: Identity({}, numerics)
        )
        if not load_config.encoder_kind:  # Its KV cache must be there before the job's model sizes its own.
            self._own_pool.identities()
        self._checkpoint = checkpoint
        kind = "encoder" if load_config.encoder_kind else "language model"
        self.model = StudentModel(kind, stored_name(name), checkpoint.commit, digest, precision)  # type: ignore[arg-type]
        self.load_seconds = time.monotonic() - started

    def cost_for(self, query: Query, teacher: Checkpoint) -> float:
        """Estimate the student's time for such a request, as a share of the model's.

        It is not measured, since the labels would then depend on the machine's load.
        """
        if self._checkpoint:
            sizes = (_size_of(self._checkpoint), _size_of(teacher))
            return sizes[0] / sizes[1] if all(sizes) else _COST_OF_UNKNOWN_SIZE
        num_orders = min(query.settings.rotations, len(query.option_names))
        if num_orders == 1 and not query.settings.reason:
            raise Refusal(
                f"--student {PLAIN_STUDENT} saves a question's rotations and reasoning, and this one has neither; "
                "add `rotations` or `reason`, or leave out --student"
            )
        return (_COST_WITHOUT_REASONING if query.settings.reason else 1) / num_orders

    def query_for(self, query: Query, choices: list[str]) -> Query | None:
        """Return what the student's model is asked about a request, or None if it has no use for a student."""
        if query.choices != choices or not is_single_choice(query.kind):
            return None
        if self.model.kind == "plain":
            return None if query.strategy_key else query.with_settings(rotations=1, reason=0)
        if query.images:
            return None
        if self.model.kind == "encoder":
            return _embedding_query(query.main_text)
        # This wording costs a row little more than its own tokens, and its last hidden state is what the student reads.
        question = query.question if query.document else None
        listing = Query(
            _START_OF_TEXT,
            document=query.main_text,
            question=question or "Which answer fits?",
            choices=query.option_names,
            descriptions=query.descriptions,
            strategy_key=_LIST_SCORER.name,
        )
        return with_scorer(listing, _LIST_SCORER)

    def queries_for_options(self, query: Query) -> list[Query | None]:
        """Return a query for each option's own name, which serves as its first example. Only an encoder has any."""
        if self.model.kind != "encoder":
            return []
        return [_embedding_query(option.replace("_", " ")) for option in query.described_options]

    def read(
        self, queries: Sequence[Query | None], meanwhile: Callable[[], None], remembers: bool = False
    ) -> list[Reading | None]:
        """Return the reading of each of the student's queries, or None where it failed."""
        pool = self._own_pool or self._workers.pool
        pool.identities()  # An encoder may still be loading, which is not to be timed as reading.
        started = time.monotonic()
        hashes = [content_hash(query) for query in queries]
        query_by_hash = dict(zip(hashes, queries, strict=True))
        new_queries = {name: query for name, query in query_by_hash.items() if query and name not in self._remembered}
        outcomes = ask_workers(pool, list(new_queries.values()), lambda _: meanwhile())
        new_readings = dict(zip(new_queries, map(_reading_of, outcomes), strict=True))
        if remembers:
            self._remembered |= new_readings

        readings = []
        seen = set()
        for name in hashes:
            reading = new_readings.get(name) or self._remembered.get(name)
            if reading and name in seen:
                reading = reading._replace(reused_tokens=reading.prompt_tokens)
            seen.add(name)
            readings.append(reading)
        self.reading_seconds += time.monotonic() - started
        self.num_read += len(new_queries)
        return readings

    def facts(self, cohort: Cohort) -> Facts:
        """Return the student's part of its rows' identity."""
        model: Facts = {name: value for name, value in msgspec.structs.asdict(self.model).items() if name != "name"}
        numerics = self._own_pool.identities()[0].numerics if self._own_pool else {}
        return numerics | model | {"question": cohort.question_id, "cohort": cohort.id}


def features_of(readings: Sequence[Reading | None], width: int | None = None) -> np.ndarray:
    """Return the features as [rows, width], with NaN where a reading is missing."""
    width = width or max((len(reading.features) for reading in readings if reading), default=1)
    features = np.full((len(readings), width), np.nan, np.float32)
    for row, reading in enumerate(readings):
        if reading:
            features[row] = reading.features
    return features


def _embedding_query(text: str) -> Query:
    return Query(_WHOLE_TEXT, document=text, named_kind=EMBEDDING)


def _reading_of(outcome: Outcome) -> Reading | None:
    if not isinstance(outcome, Answer):
        return None
    # A language model that shows no hidden state still gives the options' probabilities.
    features = np.array(outcome.embedding or outcome.probabilities, np.float32)
    return Reading(features, outcome.prompt_tokens, outcome.reused_tokens, outcome.executed_layers)


def _on_first_gpu(assignment: DeviceAssignment) -> DeviceAssignment:
    """Return the part of a model's devices that its student gets. A student never needs several."""
    return replace(assignment, gpu=assignment.gpu.split(",")[0] if assignment.gpu else None, cpu_ranks=1)


def _size_of(checkpoint: Checkpoint) -> int:
    """Return a number in proportion to a model's arithmetic for a token, or 0 if its config does not tell."""
    config = checkpoint.read_json("config.json")
    config = config.get("text_config") or config
    return int(config.get("num_hidden_layers") or 0) * int(config.get("hidden_size") or 0) ** 2
