"""Refuses a task that shows the model a dataset's questions without their options, passages, images or tools.

For example, a task may ask `{{ question }}` and forget the row's `choices`. The model would still answer, but wrongly.
`rows.py` runs this check on each row. A folded name is a column name that is trimmed and in lower case.
"""

from collections.abc import Collection, Iterable
from functools import lru_cache

from batchrun.core import values
from batchrun.core.errors import Refusal
from batchrun.manifests.extras import images, options, passages, settings
from batchrun.manifests.extras.adoption import suspects_among
from batchrun.manifests.record import Fields, folded
from batchrun.tasks.task import Task

_REQUEST_COLUMNS = frozenset(("question", "prompt", "messages"))  # These hold a dataset's ready-made request.
_MAX_CACHED_HEADERS = 1024  # The number of column sets to cache. In JSON Lines, each row may have different columns.


class Omissions:
    """Looks in each row for options, a passage, images or tools that the task leaves out.

    A task that builds its own prompt from other columns is assumed to have chosen them on purpose.
    """

    def __init__(self, task: Task, shown: Collection[str], mentioned: Collection[str]) -> None:
        """Take the folded names of the columns that the prompts show, and of all those that the task mentions."""
        questions = task.questions.values()
        self._shown = shown
        self._mentioned = mentioned
        has_document = task.document is not None or task.reads_files
        # A "bare" task shows the model nothing but the dataset's own question, prompt or chat.
        # Each `_lacks_X` flag is true if the task would fail to show a row's X.
        is_bare = _REQUEST_COLUMNS.issuperset(shown) and not has_document
        self._lacks_passage = is_bare and any(question.is_about_document for question in questions)
        self._shows_no_column = self._lacks_passage and not shown  # Any text column could then be the passage.
        self._lacks_images = is_bare
        self._lacks_tools = is_bare and all(question.tools is None for question in questions)
        self._lacks_options = "question" in shown and not any(
            question.has_choices or question.named_kind for question in questions
        )
        self.needs_row_checks = is_bare or self._lacks_options  # If this is false, the caller can skip `check`.
        self._unused_columns = lru_cache(maxsize=_MAX_CACHED_HEADERS)(self._find_unused_columns)

    def check(self, row: Fields, origin: str) -> None:
        """Raise Refusal if the row has something that the model needs and would not see."""
        names = self._unused_columns(tuple(row))
        if not names:
            return
        shown_text = "\n".join(str(value) for name, value in row.items() if folded(name) in self._shown)
        if self._lacks_options:
            _check_option_lists(row, names, shown_text, origin)
        if self._lacks_passage:
            self._check_passages(row, names, shown_text, origin)
        suspects = suspects_among(names)  # These columns have names like `image`, `tools` or `A`, `B`, `C`.
        if suspects is None:
            return
        if self._lacks_options:
            _check_option_columns(row, suspects.option_columns, shown_text, origin)
        if self._lacks_images:
            self._check_images(row, suspects.images, origin)
        if self._lacks_tools:
            _check_tools(row, suspects.settings, origin)

    def _find_unused_columns(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """Return the columns that the task does not mention, or () if their names suggest no input for the model."""
        unused = tuple(name for name in names if folded(name) not in self._mentioned)
        has_choices_or_document = any(folded(name) in ("choices", "document") for name in unused)
        if self._shows_no_column or has_choices_or_document or suspects_among(unused):
            return unused
        return ()

    def _check_passages(self, row: Fields, names: Iterable[str], shown_text: str, origin: str) -> None:
        for name in names:
            may_be_passage = (
                self._shows_no_column or folded(name) == "document" or passages.is_passage_column(folded(name))
            )
            if may_be_passage and passages.is_unseen_text(row[name], shown_text):
                column = name if name.isidentifier() else f"row[{name!r}]"
                template = "{{ " + column + " }}"
                raise _refusal(origin, [name], f'document: "{template}"')

    def _check_images(self, row: Fields, names: Iterable[str], origin: str) -> None:
        for name in names:
            if not images.images_in(row[name]):
                continue
            if self._lacks_passage:  # This implies that the task has a `question`, and only those can take images.
                raise _refusal(origin, [name], f"images: {name}")
            raise Refusal(
                f"{origin}: the model would not see {name}, which a task gives only to a 'question'; run the "
                f"manifest without the task, or add `unused: [{name}]` to ask without"
            )


def _check_option_lists(row: Fields, names: Iterable[str], shown_text: str, origin: str) -> None:
    """Refuse the run if an unused column, like `choices`, holds a list of options that the prompt does not show."""
    for name in names:
        if folded(name) in ("choices", *options.OPTION_LISTS) and _are_unseen_options(row[name], shown_text):
            raise _refusal(origin, [name], f"choices_from: {name}")


def _check_option_columns(row: Fields, columns: list[str], shown_text: str, origin: str) -> None:
    """Refuse the run if unused columns like A, B and C hold one option each, and the prompt does not show them."""
    if not columns or not options.are_clearly_options(columns):
        return
    cells = [row[name] for name in columns if row[name] is not None]
    if _are_unseen_options(cells, shown_text):
        raise _refusal(origin, columns, f'choices_from: "{options.as_expression(columns)}"')


def _check_tools(row: Fields, names: Iterable[str], origin: str) -> None:
    for name in names:
        if folded(name) == "tools" and settings.tools_in(row[name]):
            raise _refusal(origin, [name], f"tools: {name}")


def _are_unseen_options(cell: object, shown_text: str) -> bool:
    """Return whether the cell holds two or more options that are not already listed in the prompt's text."""
    parsed = values.parsed_list(cell)
    if type(parsed) not in (list, dict) or len(parsed) < 2:
        return False
    option_texts = parsed.values() if type(parsed) is dict else parsed
    return not options.are_listed_in(option_texts, shown_text)


def _refusal(origin: str, names: list[str], suggested_line: str) -> Refusal:
    """Return a Refusal that names the omitted columns, and suggests a line for the task file that would show them."""
    listed = ", ".join(names)
    return Refusal(
        f"{origin}: the model would not see {listed}; add `{suggested_line}` to the task, "
        f"or `unused: [{listed}]` to ask without"
    )
