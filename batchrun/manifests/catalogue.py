"""Lists the questions that a manifest asks, so that an export knows their columns without reading the manifest again.

`export --wide` writes a table with a group of columns for each question. Which columns those are depends on the
question's form: its kind and a few of its settings. Different records may ask one question in different forms.
"""

from typing import Any, NamedTuple

from batchrun.core.errors import RowError
from batchrun.core.kinds import KINDS
from batchrun.core.requests import Query

MAX_QUESTIONS = 2000  # The maximum number of distinct question ids that a catalogue lists.


class Form(NamedTuple):
    """The properties of a request that determine its columns in the wide table, and the model that it needs."""

    kind: str  # A key of `KINDS`.
    question_type: str | None
    long: str  # The value of --long, which says how to handle a document that does not fit.
    reasons: bool  # Whether the model writes its reasoning before a decision.
    json_schema: str | None
    encoder_kind: str | None = None  # The kind of encoder that can answer it alone, if any.
    strategy_key: str | None = None  # Set if the job chooses how to ask it.


class Catalogue:
    """Numbers the questions in order of first appearance, and records their forms.

    Once the catalogue is full, every further question gets the number MAX_QUESTIONS and is not listed.
    """

    def __init__(self, stored: Any = (), is_whole: bool = True) -> None:
        """Start empty, or restore `stored`: the result of `forms()`, possibly after a round trip through JSON.

        Raises ValueError if it has a kind of request that this release does not know.
        """
        self.numbers: dict[str | None, int] = {}  # Maps each question id to its number.
        self._forms: list[dict[Form, None]] = []  # Indexed by question number. Each dict serves as an ordered set.
        self.is_whole = is_whole  # This becomes False once a question is left out because the catalogue is full.
        for question_id, stored_forms in stored:
            forms = [Form(*stored_form) for stored_form in stored_forms]
            if any(form.kind not in KINDS for form in forms):
                raise ValueError(f"question {question_id!r} is of an unknown kind")
            self.numbers[question_id] = len(self._forms)
            self._forms.append(dict.fromkeys(forms))

    def note(self, question_id: str | None, query: Query | RowError) -> int:
        """Record the query's form under this question id, and return the question's number. An error has no form."""
        if question_id not in self.numbers:
            if len(self.numbers) == MAX_QUESTIONS:
                self.is_whole = False
                return MAX_QUESTIONS
            self.numbers[question_id] = len(self._forms)
            self._forms.append({})
        number = self.numbers[question_id]
        if isinstance(query, Query):
            settings = query.settings
            form = Form(
                kind=query.kind,
                question_type=query.question_type,
                long=settings.long,
                reasons=settings.reason > 0,
                json_schema=settings.json_schema,
                encoder_kind=query.encoder_kind,
                strategy_key=query.strategy_key,
            )
            self._forms[number][form] = None
        return number

    def forms(self) -> list[tuple[str | None, list[Form]]]:
        """Return each question's id with its forms, in the order of their numbers."""
        return [(question_id, list(self._forms[number])) for question_id, number in self.numbers.items()]
