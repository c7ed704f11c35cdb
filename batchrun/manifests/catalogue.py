"""Which questions a manifest asks, and in which forms, so that their columns are known without reading it again."""

from typing import Any, NamedTuple

from batchrun.core.requests import Query, Request

MOST_QUESTIONS = 2000


class Form(NamedTuple):
    is_decision: bool
    question_type: str | None
    long: str
    reasons: bool
    json_schema: str | None


class Catalogue:
    """Questions are numbered as they come. Those past MOST_QUESTIONS all get that number, and are not listed."""

    def __init__(self, stored: Any = (), is_whole: bool = True) -> None:
        self.numbers: dict[str | None, int] = {name: number for number, (name, _) in enumerate(stored)}
        self._forms: list[dict[tuple[Any, ...], None]] = [dict.fromkeys(map(tuple, forms)) for _, forms in stored]
        self.is_whole = is_whole

    def note(self, request: Request) -> int:
        if (number := self.numbers.get(request.question_id)) is None:
            if len(self.numbers) == MOST_QUESTIONS:
                self.is_whole = False
                return MOST_QUESTIONS
            number = self.numbers[request.question_id] = len(self.numbers)
            self._forms.append({})
        if type(query := request.query) is Query:
            own = query.settings
            self._forms[number][bool(query.choices), query.question_type, own.long, own.reason > 0, own.json_schema] = (
                None
            )
        return number

    def forms(self) -> list[tuple[str | None, list[Form]]]:
        """By question id, in the order of their numbers."""
        return [(name, list(map(Form._make, self._forms[number]))) for name, number in self.numbers.items()]
