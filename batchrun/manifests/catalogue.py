"""Lists the questions that a manifest asks, so that an export knows their columns without reading the manifest again.

The wide table of `export --wide` has some columns for each question. A question's form is what decides them, and one
question may be asked in several forms.
"""

from typing import Any, NamedTuple

from batchrun.core.errors import RowError
from batchrun.core.kinds import KINDS
from batchrun.core.requests import Query

MOST_QUESTIONS = 2000


class Form(NamedTuple):
    """What decides the columns that a request has in the wide table."""

    kind: str  # Its key in the table of kinds.
    question_type: str | None
    long: str  # The setting of that name.
    reasons: bool  # Whether the model writes its reasoning before a decision.
    json_schema: str | None


class Catalogue:
    """Numbers the questions as they come. Those past MOST_QUESTIONS all get that number, and are not listed."""

    def __init__(self, stored: Any = (), is_whole: bool = True) -> None:
        """`stored` is what `forms` returned, perhaps after a passage through JSON.

        Raises ValueError if it has a kind of request that this release does not know.
        """
        self.numbers: dict[str | None, int] = {}  # By question id.
        self._forms: list[dict[Form, None]] = []  # By number. The dicts serve as sets that keep their order.
        self.is_whole = is_whole  # False once a question has been left out.
        for question_id, stored_forms in stored:
            forms = [Form._make(stored_form) for stored_form in stored_forms]
            if any(form.kind not in KINDS for form in forms):
                raise ValueError(f"question {question_id!r} is of an unknown kind")
            self.numbers[question_id] = len(self._forms)
            self._forms.append(dict.fromkeys(forms))

    def note(self, question_id: str | None, query: Query | RowError) -> int:
        """Note that the question is asked in the form of this query, and return the question's number."""
        if question_id not in self.numbers:
            if len(self.numbers) == MOST_QUESTIONS:
                self.is_whole = False
                return MOST_QUESTIONS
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
            )
            self._forms[number][form] = None
        return number

    def forms(self) -> list[tuple[str | None, list[Form]]]:
        """Return each question's id with its forms, in the order of their numbers."""
        return [(question_id, list(self._forms[number])) for question_id, number in self.numbers.items()]
