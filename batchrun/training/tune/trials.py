"""One way to ask one question, on its gold rows: as it is, with a batch prior, and with a fitted head."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from batchrun.core.errors import RowError
from batchrun.core.requests import Answer, Head, Outcome, Query, Request
from batchrun.io.schema import SCHEMA
from batchrun.jobs.job import Job
from batchrun.manifests.parser import RecordParser
from batchrun.quality import beliefs
from batchrun.quality.priors import Priors
from batchrun.quality.tuning import Score, score_of
from batchrun.runtime.kinds import render
from batchrun.runtime.prompts.renderer import Renderer
from batchrun.runtime.scheduling.tree import common_length
from batchrun.training import ridge
from batchrun.training.tune.ways import GoldRows, Way, task_of

_COSTED_ROWS = 128
_BELIEFS = pa.schema(map(SCHEMA.field, ("question_id", "type", "probabilities")))


class Variant(NamedTuple):
    trial: "Trial"
    addition: str  # "prior", "head" or nothing.
    rights: np.ndarray
    score: Score

    @property
    def cost(self) -> float:
        return (self.score.tokens or 0) * (self.score.layers or 0)


class Trial:
    def __init__(self, job: Job, rows: GoldRows, way: Way, depths: tuple[int, ...]) -> None:
        """Heads are tried at `depths`. Raises Refusal if the question cannot be asked in this way."""
        self.rows, self.way = rows, way
        self.job = job.with_task(task_of(job).asking_only(rows.name, way.question))
        parser = RecordParser(replace(self.job.reading, hashes=False), lambda _: None, needs_ids=False)
        self.requests = [parser.parse(*rows.record(at)).requests[0] for at in range(len(rows.graded))]
        self.queries = [each.query for each in self.requests if isinstance(each.query, Query)]
        self.depths = depths if rows.has_fixed_options and all(map(_can_have_head, self.queries)) else ()
        self.answers: list[Outcome] = []
        self.states: list[Outcome] = []
        self.variants: list[Variant] = []
        self.tokens, self.note = 0.0, ""

    @property
    def likely_tokens(self) -> float:
        """Of a row. Reasoning is written, and then read again."""
        return max(self.tokens + 2 * self.queries[0].settings.reason, 1)

    @property
    def shares_documents(self) -> bool:
        """With the other ways, and the other questions."""
        return all(not each.examples and each.settings.layout == "document-first" for each in self.queries)

    def prompts(self, renderer: Renderer) -> list[list[bytes]]:
        """Those of some rows, for their cost. Raises the error of a way that fails on most."""
        found, errors = [], []
        for query in (each.query for each in self.requests[:_COSTED_ROWS]):
            try:
                if isinstance(query, RowError):
                    raise query
                found.append([np.array(each.token_ids, np.int32).tobytes() for each in render(renderer, query)])
            except RowError as error:
                errors.append(error)
        if len(errors) >= len(found):
            raise errors[0]
        return found

    def work(self, count: int) -> Iterable[tuple[int, Request, list[Outcome]]]:
        """What it takes to have answered so many rows: each one's place, a request, and the list for its outcome."""
        for at in range(len(self.answers), min(count, len(self.requests))):
            yield at, (request := self.requests[at]), self.answers
            if self.depths and isinstance(request.query, Query):
                probe = msgspec.structs.replace(request.query, head=Head(None, self.depths))
                request = msgspec.structs.replace(request, query=probe)
            yield from [(at, request, self.states)] if self.depths else []

    def judge(self, num_layers: int) -> None:
        """On the rows answered so far, but for the examples. An error counts as a wrong answer."""
        count, graded = len(self.answers), self.rows.graded
        answers = {at: each for at, each in enumerate(self.answers) if isinstance(each, Answer)}
        table = pa.Table.from_pylist(
            [{"type": x.type, "probabilities": x.probabilities} for x in answers.values()], _BELIEFS
        )
        tokens = self.tokens + 2 * sum(each.generated_tokens for each in answers.values()) / count
        picks = {"": _picks(table, list(answers))}
        if self.rows.has_fixed_options or "scoring" not in self.way.question.settings:
            picks["prior"] = _picks(Priors([table]).applied(table), list(answers))
        if self.way.question.prior == "batch":
            picks[""] = picks.pop("prior", picks[""])
        layers = dict.fromkeys(picks, num_layers)
        if training := self._training():
            chosen = ridge.cross_validated(*training[1:]).reshape(len(training[0]), -1)
            picks["head"] = dict(zip(training[0], chosen, strict=True))
            self.head, self.fitted_rows = ridge.fit(*training[1:]), training[0]
            layers["head"] = self.depths[self.head.layer]
        judged, self.variants = np.flatnonzero(~self.rows.is_example[:count]).tolist(), []
        for addition, found in picks.items():
            rights = np.array([at in found and (found[at] == graded[at].gold).all() for at in judged])
            name = ", ".join(filter(None, [self.way.name, addition]))
            self.variants.append(Variant(self, addition, rights, score_of(name, rights, tokens, layers[addition])))

    def _training(self) -> tuple[list[int], np.ndarray, np.ndarray, int, np.ndarray] | None:
        """The rows' places, and what `ridge.fit` takes. Each label of a multi-label row is a case of yes or no."""
        rows, shows = self.rows, self.way.question.examples is not None
        found = {
            at: [np.frombuffer(part or b"", np.float32).reshape(len(self.depths), -1) for part in each.taps.values()]
            for at, each in enumerate(self.states)
            if isinstance(each, Answer) and each.taps and not (shows and rows.is_example[at])
        }
        places = list(found)
        if len(set(groups := rows.groups[places])) < ridge.FOLDS:
            return None
        gold = np.array([rows.graded[at].gold for at in places])
        states = np.array([part for parts in found.values() for part in parts])
        size = 2 if rows.is_multi_label else len(rows.queries[0].choices or ())
        return places, states, gold.ravel(), size, groups.repeat(gold.shape[1])


def _picks(table: pa.Table, places: list[int]) -> dict[int, np.ndarray]:
    """By the places of the table's rows."""
    return {
        places[at]: x for rows, found in beliefs.beliefs_in(table) for at, x in zip(rows, found.picks(), strict=True)
    }


def _can_have_head(query: Query) -> bool:
    settings = query.settings
    is_one_prompt = settings.rotations == 1 and settings.scoring != "text" and settings.long != "chunks"
    return is_one_prompt and not settings.reason and settings.effort == "high"


def distinct_tokens(prompts: Iterable[bytes]) -> int:
    """As the tree computes them: a common start once, and each prompt's last token apart."""
    total, previous = 0, b""
    for each in sorted(prompts):
        total += len(each) // 4 - common_length(previous[:-4], each[:-4]) // 4
        previous = each
    return total
