"""A passage beside a question that has no document, or beside a prompt that lacks it."""

import re
from typing import Any

from batchrun.core import values
from batchrun.manifests.extras.record import IN_A_TASK, Draft
from batchrun.manifests.record import folded

PASSAGE_NAMES = ("passage", "article", "story", "paragraph", "context")
# These may as well hold the answer, or the whole example in another form.
_DOUBTFUL_NAMES = (
    *("text", "content", "body", "doc", "input", "premise", "abstract", "transcript"),
    *("passages", "paragraphs", "contexts", "documents", "docs", "ctxs"),
)
_IDENTIFIER = re.compile(r"[!-~]{0,40}")
_LONG_PASSAGE = 200  # In characters. A shorter text beside a prompt is more likely a note, unless the prompt names it.
_OPENING_WORDS = 6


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
        _refuse_passage_beside_prompt(draft, names)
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


def _refuse_passage_beside_prompt(draft: Draft, names: list[str]) -> None:
    """Refuse a passage that the prompt seems to be about, and does not hold."""
    prompt = " ".join(draft.text.split())
    if not prompt:
        return
    for name in names:
        passage = draft.metadata[name]
        # Beside a prompt, a story is what somebody wrote in reply.
        if folded(name) not in PASSAGE_NAMES or folded(name) == "story" or type(passage) is not str:
            continue
        opening = " ".join(passage.split()[:_OPENING_WORDS])  # The prompt may hold only the passage's start.
        if opening in prompt or _IDENTIFIER.fullmatch(passage.strip()):
            continue
        if len(passage) >= _LONG_PASSAGE or folded(name) in re.findall(r"\w+", prompt.lower()):
            remedy = f"put it into the prompt, as a template in {IN_A_TASK} can"
            raise draft.refusal(f"the model would not see '{name}'", remedy)
