"""Handles passages: texts in extra columns, such as `context`, that a question or a prompt is probably about.

A question without a document gets the passage as its document. A prompt that leaves out its passage is refused.
"""

import re
from typing import Any

from batchrun.core import values
from batchrun.manifests.extras.record import IN_A_TASK, RecordInProgress
from batchrun.manifests.record import folded

PASSAGE_NAMES = ("passage", "article", "story", "paragraph", "context")
# These columns may hold a passage, but they could equally hold the answer, or the whole example in another form.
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
# Next to a prompt, a text with fewer characters than this is taken for a note, unless the prompt mentions its column.
_LONG_PASSAGE = 200
_OPENING_WORDS = 6  # A prompt that contains this many of a passage's first words is assumed to include the passage.


def is_passage_column(name: str) -> bool:
    """Return whether a column with this name, which must be trimmed and in lower case, may hold a passage."""
    return name in PASSAGE_NAMES or name in _DOUBTFUL_NAMES


def is_unseen_text(value: Any, shown: str) -> bool:
    """Return whether the value has prose that is not in `shown`. Numbers and short identifiers do not count."""
    if type(value) is dict:
        return any(is_unseen_text(member, shown) for member in value.values())
    if type(value) is list:
        return any(is_unseen_text(item, shown) for item in value)
    if type(value) is not str:
        return False
    text = value.strip()
    return not _IDENTIFIER.fullmatch(text) and text not in shown


def use_passage(record: RecordInProgress, names: list[str], can_have_document: bool = True) -> None:
    """Make the passage the record's document, or refuse the run if it is ambiguous or cannot be used as one.

    `names` are the metadata fields that may hold a passage.
    """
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
    # A string that spells out a list or an object, as a CSV cell can, is not plain text.
    is_plain_text = type(passage) is str and type(values.parsed_list(passage)) is str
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
    """Refuse the run if the prompt seems to be about a passage that it does not contain."""
    prompt = " ".join(record.text.split())
    if not prompt:
        return
    for written_name in names:
        name = folded(written_name)
        passage = record.metadata[written_name]
        # In a dataset of prompts, a `story` column holds the response to the prompt, and not its input.
        is_passage_name = name in PASSAGE_NAMES and name != "story"
        if not is_passage_name or type(passage) is not str:
            continue
        opening = " ".join(passage.split()[:_OPENING_WORDS])  # The prompt may hold only the passage's start.
        if opening in prompt or _IDENTIFIER.fullmatch(passage.strip()):
            continue
        prompt_words = re.findall(r"\w+", prompt.lower())
        if len(passage) >= _LONG_PASSAGE or name in prompt_words:
            remedy = f"put it into the prompt, as a template in {IN_A_TASK} can"
            raise record.refusal(f"the model would not see '{written_name}'", remedy)
