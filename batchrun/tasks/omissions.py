"""Refuses a task that asks a dataset's own questions without what belongs to them."""

from collections.abc import Collection
from functools import lru_cache

from batchrun.core import values
from batchrun.core.errors import Refusal
from batchrun.manifests.extras import images, options, passages, settings
from batchrun.manifests.extras.adoption import suspects_among
from batchrun.manifests.record import Fields, folded
from batchrun.tasks.task import Task

_REQUEST_COLUMNS = frozenset(("question", "prompt", "messages"))


class Omissions:
    """A task that words its own prompt from a table's columns has chosen among them, and is not questioned."""

    def __init__(self, task: Task, shown: Collection[str], used: Collection[str]) -> None:
        """`shown` has the folded names of the columns in the prompts, and `used` all that the task mentions."""
        questions = task.questions.values()
        self._shown = shown
        self._used = used
        has_document = task.document is not None or task.reads_files
        is_bare = _REQUEST_COLUMNS.issuperset(shown) and not has_document
        self._lacks_passage = is_bare and any(question.question is not None for question in questions)
        self._shows_nothing = self._lacks_passage and not shown
        self._lacks_images = is_bare
        self._lacks_tools = is_bare and all(question.tools is None for question in questions)
        self._lacks_options = "question" in shown and not any(question.has_choices for question in questions)
        self.are_possible = is_bare or self._lacks_options
        self._unused_suspects = lru_cache(maxsize=1024)(self._find_unused_suspects)

    def _find_unused_suspects(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """Return the unused columns, or none if no name among them is of interest."""
        unused = tuple(name for name in names if folded(name) not in self._used)
        has_ours = any(folded(name) in ("choices", "document") for name in unused)
        return unused if self._shows_nothing or has_ours or suspects_among(unused) else ()

    def check(self, row: Fields, origin: str) -> None:
        """Raise Refusal if the row has something that the model needs and would not see."""
        names = self._unused_suspects(tuple(row))
        if not names:
            return
        asked = "\n".join(str(value) for name, value in row.items() if folded(name) in self._shown)
        for name in names if self._lacks_options else ():
            if folded(name) in ("choices", *options.OPTION_LISTS) and _are_unseen_options(row[name], asked):
                raise _refusal(origin, [name], f"choices_from: {name}")
        for name in names if self._lacks_passage else ():
            may_be_passage = self._shows_nothing or folded(name) == "document" or passages.names_passage(folded(name))
            if may_be_passage and passages.is_unseen_text(row[name], asked):
                column = name if name.isidentifier() else f"row[{name!r}]"
                raise _refusal(origin, [name], f'document: "{{{{ {column} }}}}"')
        suspects = suspects_among(names)
        if suspects is None:
            return
        columns = suspects.option_columns
        if self._lacks_options and columns and options.are_clearly_options(columns):
            cells = [row[name] for name in columns if row[name] is not None]
            if _are_unseen_options(cells, asked):
                raise _refusal(origin, columns, f'choices_from: "{options.as_expression(columns)}"')
        for name in suspects.images:
            if self._lacks_images and images.images_in(row[name]):
                if self._lacks_passage:
                    raise _refusal(origin, [name], f"images: {name}")
                raise Refusal(
                    f"{origin}: the model would not see {name}, which a task gives only to a 'question'; run the "
                    f"manifest without the task, or add `unused: [{name}]` to ask without"
                )
        for name in suspects.settings:
            if self._lacks_tools and folded(name) == "tools" and settings.tools_in(row[name]):
                raise _refusal(origin, [name], f"tools: {name}")


def _are_unseen_options(cell: object, asked: str) -> bool:
    given = values.parsed_list(cell)
    if type(given) not in (list, dict) or len(given) < 2:
        return False
    return not options.are_listed_in(given.values() if type(given) is dict else given, asked)


def _refusal(origin: str, names: list[str], key: str) -> Refusal:
    listed = ", ".join(names)
    return Refusal(
        f"{origin}: the model would not see {listed}; add `{key}` to the task, or `unused: [{listed}]` to ask without"
    )
