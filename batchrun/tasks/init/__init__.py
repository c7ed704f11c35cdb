"""Guesses a task file from a table, for `batchrun init`.

`sample.py` reads the first rows, `roles.py` guesses what each column is for, and this module writes the result as YAML.
A column is identified by the Jinja expression that selects it, such as post.body or row["Ticket text"]. The "gold"
column holds the right answers.
"""

import json
import re
from typing import Any

from batchrun.core.values import LETTERS
from batchrun.tasks.init.roles import Roles, classes_among, name_of, roles_in
from batchrun.tasks.init.sample import Sample, Table, sample_of

# These commented-out examples end every generated file.
_MORE_QUESTIONS = [
    "  # urgent:",
    "  #   question: Does this need an answer today?",
    "  #   choices: [yes, no]",
    "  # facts:",
    "  #   question: Extract the amount, as JSON.",
    "  #   json_schema: {type: object, properties: {amount: {type: number}}, required: [amount]}",
]


def task_text_for(table: Table) -> str:
    """Return the YAML of a task that can be run on the table without any editing."""
    sample = sample_of(table)
    column_names = _quoted(", ".join(sample.columns))[1:-1]  # Escaped, but without the quotes.
    lines = [
        "# Use it with --task. `batchrun render` shows the prompts, and --sample 20 tries them.",
        f"# The columns are: {column_names}",
        "",
        *_input_option_lines(sample, table),
        "# Any flag may be a key too:",
        "# model: HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "# long: chunks",
        "",
        "# Which rows to take, as an expression:",
        '# where: language == "en"',
        "",
    ]
    if sample.is_folder_of_documents:
        roles = Roles()
        lines += ["# Each file is a document.", "id: path", "document_path: path", ""]
    else:
        roles = roles_in(sample.columns, sample.num_rows)
        lines += _row_lines(roles)
    return "\n".join([*lines, *_question_lines(roles, sample), *_MORE_QUESTIONS, ""])


def _input_option_lines(sample: Sample, table: Table) -> list[str]:
    """Return the YAML lines for the options needed to parse the table: its column names, encoding and sheet."""
    lines = []
    reading = sample.table.reading
    has_generated_names = reading.header != table.reading.header
    if has_generated_names:
        lines.append("# The first line looks like data, so these name the columns. If it is a header, remove this key.")
    for key, value in {"columns": reading.header, "encoding": reading.encoding, "table": reading.table}.items():
        if value:
            lines.append(f"{key}: {_quoted(value)}")
    return [*lines, ""] if lines else []


def _row_lines(roles: Roles) -> list[str]:
    """Return the YAML lines for a row's id, its document and its images."""
    lines = ["# Unique in each row. Without it, a row's position is its id."]
    lines.append(f"id: {_quoted(roles.id)}" if roles.id else "# id: ticket")
    lines.append("")
    if roles.chat:
        return lines
    document_lines = []
    for column in roles.texts:
        heading = f"{_title(column).capitalize()}: " if len(roles.texts) > 1 else ""
        document_lines.append(heading + _jinja_placeholder(column))
    document = "\n".join(document_lines)
    lines.append("# What the model reads, as a Jinja template. It is computed once for all questions.")
    lines.append(f"document: {_quoted(document)}" if document else '# document: "{{ text }}"')
    if roles.images:
        listed = roles.images[0] if len(roles.images) == 1 else f"[{', '.join(roles.images)}]"
        lines.append(f"images: {_quoted(listed)}")
    return [*lines, ""]


def _question_lines(roles: Roles, sample: Sample) -> list[str]:
    """Return the YAML lines for `questions`. There is one question, named after the gold column or else "answer"."""
    gold_name = name_of(roles.gold or "")
    name = re.sub("[^a-z0-9]+", "_", gold_name).strip("_") or "answer"
    lines = ["questions:", f"  {name}:"]
    lines += [f"    {key}: {_quoted(value)}" for key, value in _question_keys(roles, sample).items()]
    if roles.gold:
        comment = "# The right answer, where it is known, for `batchrun evaluate`."
        lines.append(f"    gold: {_quoted(roles.gold)}  {comment}")
    return lines


def _question_keys(roles: Roles, sample: Sample) -> dict[str, Any]:
    """Return the keys of the generated question.

    Use the rows' own chats or questions if they have any. Otherwise ask for the label if the gold column holds labels,
    and failing that for a one-sentence summary.
    """
    keys: dict[str, Any] = {}
    if roles.chat:
        keys["messages"] = roles.chat
        if roles.chat_has_reply:
            keys["drop_final_message"] = True
    elif roles.question:
        keys["question"] = _jinja_placeholder(roles.question)
        if roles.options:
            keys["choices_from"] = roles.options
    else:
        # Scan the whole table, because one that is sorted by label has only some of the classes in its first rows.
        classes = classes_among(sample.all_values(roles.gold)) if roles.gold else []
        keys["question"] = "What is this about? Answer in one sentence."
        if roles.gold and classes:
            keys = {"question": f"Which {_title(roles.gold)} fits best?", "choices": classes}
        if len(classes) > len(LETTERS):  # There are too many options to give each a letter, so score their names.
            keys["scoring"] = "name"
    if roles.tools:
        keys["tools"] = roles.tools
    return keys


def _jinja_placeholder(column: str) -> str:
    """Return the Jinja that prints the column."""
    return "{{ " + column + " }}"


def _title(column: str) -> str:
    """Return the column's name without any braces, which Jinja could mistake for template syntax."""
    return re.sub("[{}]", "", name_of(column))


def _quoted(value: Any) -> str:
    """Return the value as YAML. JSON is valid YAML, once the characters that cannot be printed are escaped."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)
