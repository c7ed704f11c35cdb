"""A passage beside a question that has no document."""

import re
from typing import Any

from batchrun import values
from batchrun.manifests.extras.record import IN_A_TASK, Draft
from batchrun.manifests.record import folded

PASSAGE_NAMES = ("passage", "article", "story", "paragraph", "context")
# These may as well hold the answer, or the whole example in another form.
_DOUBTFUL_NAMES = (
    *("text", "content", "body", "doc", "input", "premise", "abstract", "transcript"),
    *("passages", "paragraphs", "contexts", "documents", "docs", "ctxs"),
)
_IDENTIFIER = re.compile(r"[!-~]{0,40}")


def names_passage(name: str) -> bool:
    """Return whether a column of this folded name may be what a question is about."""
    return name in PASSAGE_NAMES or name in _DOUBTFUL_NAMES


def is_unseen_text(value: Any, shown: str) -> bool:
    """Return whether the value has prose that `shown` lacks. A number or a code is none."""
    if type(value) in (list, dict):
        return any(is_unseen_text(part, shown) for part in (value.values() if type(value) is dict else value))
    return type(value) is str and not _IDENTIFIER.fullmatch(value.strip()) and value.strip() not in shown


def use_passage(draft: Draft, names: list[str], can_have_document: bool = True) -> None:
    """Make the passage the document. `names` are those of the fields that could be it."""
    if "question" not in draft.fields and "questions" not in draft.fields:
        return
    unseen = [name for name in names if is_unseen_text(draft.metadata[name], draft.text)]
    passages = [name for name in unseen if folded(name) in PASSAGE_NAMES] or unseen
    if not passages:
        return
    name = passages[0]
    passage = draft.metadata[name]
    is_text = type(passage) is str and type(values.parsed_list(passage)) is str
    if len(passages) == 1 and folded(name) in PASSAGE_NAMES and is_text and can_have_document:
        draft.fields["document"] = draft.metadata.pop(name)
        return
    listed = " or ".join(f"'{name}'" for name in passages)
    remedy = f"give a template as 'document' in {IN_A_TASK}"
    if is_text and can_have_document:
        remedy = f"give --document-field {name}, or a template as 'document' in {IN_A_TASK}"
    raise draft.refusal(f"the question has no document, and the model would not see {listed}", remedy)
