"""Makes a passage the document of a question that has none, and refuses a prompt that lacks its passage."""

import re
from typing import Any

from batchrun.core import values
from batchrun.manifests.extras.record import IN_A_TASK, RecordInProgress
from batchrun.manifests.record import folded

PASSAGE_NAMES = ("passage", "article", "story", "paragraph", "context")
# These may as well hold the answer, or the whole example in another form.
_DOUBTFUL_NAMES = (
    "text",
    "content",
    "body",
    "doc",
    "input",
    "premise",
    "abstract",
    "transcript",
    "passages",
    "paragraphs",
    "contexts",
    "documents",
    "docs",
    "ctxs",
)
_IDENTIFIER = re.compile(r"[!-~]{0,40}")  # A short run of ASCII without spaces, like A-17.
_LONG_PASSAGE = 200  # In characters. A shorter text beside a prompt is more likely a note, unless the prompt names it.
_OPENING_WORDS = 6  # A prompt that has so many of a passage's first words is taken to hold it.


def names_passage(name: str) -> bool:
    """Return whether a column of this folded name may be what a question is about."""
    return name in PASSAGE_NAMES or name in _DOUBTFUL_NAMES


def is_unseen_text(value: Any, shown: str) -> bool:
    """Return whether the value has prose that `shown` lacks. A number or a code is none."""
    if type(value) is dict:
        return any(is_unseen_text(member, shown) for member in value.values())
    if type(value) is list:
        return any(is_unseen_text(item, shown) for item in value)
    if type(value) is not str:
        return False
    text = value.strip()
    return not _IDENTIFIER.fullmatch(text) and text not in shown


def use_passage(record: RecordInProgress, names: list[str], can_have_document: bool = True) -> None:
    """Make the passage the document, or refuse the run if it is unclear which it is. `names` are the possible ones."""
    if "question" not in record.fields and "questions" not in record.fields:
        _refuse_passage_beside_prompt(record, names)
        return
    unseen_names = [name for name in names if is_unseen_text(record.metadata[name], record.text)]
    if not unseen_names:
        return
    clear_names = [name for name in unseen_names if folded(name) in PASSAGE_NAMES]
    candidates = clear_names or unseen_names

    name = candidates[0]
    passage = record.metadata[name]
    is_plain_text = type(passage) is str and type(values.parsed_list(passage)) is str  # A cell may spell out a list.
    can_be_document = is_plain_text and can_have_document
    if len(clear_names) == 1 and can_be_document:
        record.fields["document"] = record.metadata.pop(name)
        return

    if can_be_document:
        remedy = f"give --document-field {name}, or a template as 'document' in {IN_A_TASK}"
    else:
        remedy = f"give a template as 'document' in {IN_A_TASK}"
    listed = " or ".join(f"'{candidate}'" for candidate in candidates)
    raise record.refusal(f"the question has no document, and the model would not see {listed}", remedy)


def _refuse_passage_beside_prompt(record: RecordInProgress, names: list[str]) -> None:
    """Refuse a passage that the prompt seems to be about, and does not hold."""
    prompt = " ".join(record.text.split())
    if not prompt:
        return
    for written_name in names:
        name = folded(written_name)
        passage = record.metadata[written_name]
        # Beside a prompt, a story is what somebody wrote in reply.
        if name not in PASSAGE_NAMES or name == "story" or type(passage) is not str:
            continue
        opening = " ".join(passage.split()[:_OPENING_WORDS])  # The prompt may hold only the passage's start.
        if opening in prompt or _IDENTIFIER.fullmatch(passage.strip()):
            continue
        prompt_words = re.findall(r"\w+", prompt.lower())
        if len(passage) >= _LONG_PASSAGE or name in prompt_words:
            remedy = f"put it into the prompt, as a template in {IN_A_TASK} can"
            raise record.refusal(f"the model would not see '{written_name}'", remedy)
