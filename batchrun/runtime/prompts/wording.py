"""How a document, a question and its options are worded. No torch."""

from dataclasses import asdict, dataclass

from batchrun.requests import LETTERS, Query, content_hash


@dataclass(frozen=True)
class Wording:
    """Part of the meaning of stored results: another default would keep every old output from resuming."""

    document: str = "Document:\n{document}\n\n"
    question: str = "Question: {question}"
    option: str = "\n{letter}. {choice}"
    choose: str = "\nAnswer with the letter only."
    raw_system: str = "{system}\n\n"
    raw_answer: str = "\nAnswer:"

    @property
    def digest(self) -> str:
        return content_hash(asdict(self))

    def ask(self, query: Query, raw: bool) -> str:
        """The user's turn, or with `raw` the text to be continued."""
        parts = [] if query.document is None else [self.document.format(document=query.document)]
        parts.append(self.question.format(question=query.question))
        for letter, choice in zip(LETTERS, query.choices or [], strict=False):
            parts.append(self.option.format(letter=letter, choice=choice))
        if raw:
            parts.append(self.raw_answer)
        elif query.choices:
            parts.append(self.choose)
        return "".join(parts)
