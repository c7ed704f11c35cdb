"""Tests that a task's templates treat a text cell as the number, date or truth value that it spells.

If the cell is ambiguous or invalid, its row gets an error that explains why.

A task is a file of Jinja templates that turn each row of a table into requests. Its `where` filters the rows, and its
`gold` names the right answer. `earlier_rules` reads a table as release 0.3 did.
"""

import csv
import random

import pytest

from batchrun.core.errors import Refusal, RowError
from batchrun.tasks.compiled import FileTask
from batchrun.tasks.file import checked_task
from tests.support.command import write_jsonl
from tests.support.manifests import requests_of


@pytest.fixture
def queries_of(tmp_path):
    """Return a function that applies a task to rows, and maps each row's number to its query or its error."""

    def queries_of(task, rows, delimiter=",", **reading):
        """Write the rows as CSV, or as JSON Lines if `delimiter` is None, and read them back through the task."""
        rows = [{"id": number} | row for number, row in enumerate(rows)]
        path = tmp_path / ("rows.csv" if delimiter else "rows.jsonl")
        if delimiter:
            with path.open("w", newline="") as file:
                writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
                writer.writeheader()
                writer.writerows(rows)
        else:
            write_jsonl(path, rows)
        file_task = FileTask(checked_task(task, "task", tmp_path))
        requests = requests_of(path, task=file_task, **reading)
        return {int(request.id): request.query for request in requests}

    return queries_of


@pytest.fixture
def printed(queries_of):
    def printed(template, a="", b="", delimiter=",", **reading):
        """Return what the template prints for a row of these two cells, or else the row's error."""
        task = {"prompt": ">" + template}  # The ">" keeps the prompt from being empty.
        query = queries_of(task, [{"a": a, "b": b}], delimiter, **reading)[0]
        if isinstance(query, RowError):
            return query.describe("")
        return query.prompt.removeprefix(">")

    return printed


@pytest.mark.parametrize(
    ("template", "a", "b", "expected"),
    [
        ("{{ a + b }} {{ a - b }} {{ a * 2 }} {{ a / b }} {{ -a }} {{ b % a }}", "9", "10", "19 -1 18 0.9 -9 1"),
        ("{{ a + b }}", "0.1", "0.2", "0.3"),
        ("{{ a + b }}", "$1,200.50", "(200)", "1000.5"),
        ("{{ a + b }}", "$2,000", "\uff11\uff0e\uff15", "2001.5"),  # `b` is 1.5 in full-width characters.
        ("{{ a > b }} {{ a|trim < b|trim }} {{ 1 < a < b }} {{ a < '10' }}", "9", "10", "False True True True"),
        ("{{ a == b }} {{ a == 1.5 }} {{ a in [1.5] }} {{ a == '1.5' }}", "1.50", "1.5", "True True True False"),
        ("{{ a == b }} {{ a == 7 }} {{ b in range(9) }}", "007", "7", "False True True"),
        ("{{ a == b }}", "9007199254740993", "9007199254740992", "False"),  # These would be equal as floats.
        ("{{ [a, b]|max }} {{ [b, a]|sort }} {{ [a, b]|sum }}", "9", "10", '10 ["9", "10"] 19'),
        ("{{ [a, b]|min }} {{ [a, b]|sum }} {{ a < b }} {{ a|float > 1 }}", "", "10", "10 10 False False"),
        ("{{ [a, b]|select('gt', 9)|list }} {{ a is odd }}", "9", "10", '["10"] True'),
        ("{{ a|round(1) }} {{ b|float }} {{ b|int }}", "2.26", "1.234,5", "2.3 1234.5 1234"),
        ("{% if a %}A{% elif not b %}B{% endif %}", "FALSE", "0.00", "B"),
        ("{{ 'y' if a and b else 'n' }} {{ a and 'y' or 'n' }} {{ a == 0 }}", "false", "1", "n n True"),
        ("{% set c = a or b %}{% set d = a and b %}{{ c }} {{ d }}", "false", "true", "true false"),
        ("{{ a == true }} {{ b is false }} {{ b == 'false' }}", "yes", "False", "True True True"),
        ("{{ a < b }} {{ a > '2024-09-01' }}", "9/30/2024", "10/1/2024", "True True"),
        ("{{ a < b }} {{ b >= '2024' }}", "31.12.2023", "2024-01-01T08:00:00Z", "True True"),
        ("{{ a < b }}", "9:30 AM", "10:00", "True"),
        ("{{ a < b }}", "2 Feb 2024", "Jan 3, 2025", "True"),
        ("{{ a|date('%d/%m/%Y') > '2024-01-15' }}", "01/02/2024", "", "True"),
        ("{% for x in a %}<{{ x }}>{% endfor %} {{ a|length }} {{ a[b|int] }}", "['p', 'q']", "1", "<p><q> 2 q"),
        ("{{ ['x', 'y'][a] }} {{ '*' * b }}", "1", "3", "y ***"),
        ("{{ a is number and a > 1 }} {{ a|float(0) }}", "NaN", "", "False 0"),
        # In these, a cell is meant as text, and stays text.
        ("{{ a }} {{ a ~ b }} {{ a + '-' + b }} {{ '%s!' % a }}", "007", "1.50", "007 0071.50 007-1.50 007!"),
        ("{{ a + b }} {{ a < 'N' }} {{ a * 2 }} {{ 'ai' in a }}", "Main", "12", "Main12 True MainMain True"),
        ("{{ a or 'none' }} {{ [a, b]|select|list }}", "0", "", '0 ["0"]'),
        ("{% if a %}Comment: {{ a }}{% endif %} {{ [a, b]|sort }}", "No", "12", 'Comment: No ["12", "No"]'),
    ],
)
def test_a_cell_counts_by_value(printed, template, a, b, expected):
    assert printed(template, a, b) == expected


@pytest.mark.parametrize(
    ("template", "a", "b", "delimiter", "expected_message"),
    [
        ("{{ a > 100 }}", "1.500", "", ";", "'1.500' may be 1.5 or 1500; name the decimal mark, as in a|number(\",\")"),
        ("{{ a|float }}", "1,500", "", ",", "may be 1500 or 1.5"),
        ("{{ a > 0.1 }}", "5%", "", ",", "may be 5 or 0.05"),
        ("{{ a > 100 }}", "NaN", "", ",", "'NaN' is not a number; fix or empty the cell"),
        ("{{ a > b }}", "unknown", "3", ",", "'unknown' is not a number"),
        ("{{ a + b }}", "n/a", "3", ",", "is not a number"),
        ("{{ [a, b]|max }}", "NaN", "3", ",", "is not a number"),
        ("{{ a|int }}", "few", "", ",", "give a default, like |int(0)"),
        ("{{ a > '2024-01-15' }}", "01/02/2024", "", ",", "may have the day or the month first"),
        ("{{ a > '2024-01-15' }}", "last week", "", ",", "cannot be compared as a date"),
        ("{% if a %}VIP{% endif %}", "no", "", ",", 'write a == "yes", or a != ""'),
        ("{{ a + b }}", "020", "7946", ",", "write a ~ b to join them"),
        # With no delimiter the file is JSON Lines, where a string of digits may well be meant as text.
        ("{{ a + b }}", "415", "5551234", None, "write a ~ b to join them"),
        ("{{ 'art' in a }}", '["party"]', "", ",", "only as a part of an item"),
    ],
)
def test_a_cell_without_one_value_is_named_with_the_remedy(printed, template, a, b, delimiter, expected_message):
    message = printed(template, a, b, delimiter)
    assert message.startswith("field 'a': in the task's 'prompt', ")
    assert expected_message in message


def test_a_point_is_doubtful_only_among_semicolons_and_only_if_it_matters(printed):
    """In a semicolon-separated file, "1.500" may be 1.5 or 1500. That is no error if both give the same result."""
    assert printed("{{ a > 100 }}", "1.500") == "False"
    assert printed("{{ a > 1 }} {{ a|number(',') }} {{ b * 2 }}", "1.500", "2,25", delimiter=";") == "True 1500 4.5"


def test_where_gives_an_error_row_and_does_not_leave_out_a_doubtful_cell(queries_of):
    rows = [{"amount": cell} for cell in ("1.500", "NaN", "99,5", "100,5", "")]
    queries = queries_of({"where": "amount > 100", "prompt": "p"}, rows, delimiter=";")
    is_error_by_row = {number: type(query) is RowError for number, query in queries.items()}
    assert is_error_by_row == {0: True, 1: True, 3: False}  # `where` filters out row 2 (99.5) and row 4 (empty).


@pytest.mark.parametrize("condition", ["a > b", "a + b >= 3 and not flag", "flag or a == b", "[a, b]|max * 2 < 9"])
def test_where_takes_the_rows_that_python_takes_by_their_typed_values(queries_of, condition):
    pick = random.Random(0).choice
    numbers = [-10, -2.5, 0, 0.5, 2, 2.0, 9, 10, 100, 1e-05]
    rows = [{"a": pick(numbers), "b": pick(numbers), "flag": pick([True, False])} for _ in range(100)]
    in_python = condition.replace("[a, b]|max", "max(a, b)")
    expected = [number for number, row in enumerate(rows) if eval(in_python, {}, row)]
    assert list(queries_of({"where": condition, "prompt": "p"}, rows)) == expected


def test_an_earlier_output_is_read_with_the_prompts_that_it_has(printed, queries_of):
    """Release 0.3 joined and compared two cells as text. Its outputs must be read that way to get the same prompts."""
    assert printed("{{ a + b }} {{ a > b }}", "9", "10", earlier_rules=True) == "910 True"
    rows = [{"a": "NaN"}, {"a": "200"}]
    assert list(queries_of({"where": "a > 100", "prompt": "p"}, rows, earlier_rules=True)) == [1]


@pytest.mark.parametrize(
    "template",
    [
        "{{ a * 10**9 }}",
        "{{ 10**(10**10) }}",
        "{{ [[a] * 100000] * 100000 }}",
        "{{ 'x'|center(1000000000) }}",
        "{{ a.ljust(10**9) }}",
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        pytest.param(
            "{% set n = namespace(s=a) %}{% for i in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            marks=pytest.mark.slow,
        ),
        "{% set n = namespace(x=9) %}{% for i in range(99) %}{% set n.x = n.x * n.x %}{% endfor %}",
        pytest.param(
            "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_template_without_bounds_ends_in_an_error(printed, template):
    assert "over the limit of" in printed(template, "some text")


def test_a_chain_of_powers_needs_parentheses(printed):
    with pytest.raises(Refusal, match="needs parentheses"):
        printed("{{ 10**10**10 }}")


def test_loops_within_the_limit_run_whole(printed):
    template = "{% for i in range(30) %}{% for j in range(30) %}{{ loop.length }}{% endfor %}{% endfor %}"
    assert printed(template) == "30" * 900


def test_a_gold_cell_that_cannot_be_read_is_not_passed_over(queries_of):
    task = {"prompt": "p", "gold": "score > 3"}
    queries = queries_of(task, [{"score": "NaN"}, {"score": ""}])
    assert [type(query) is RowError for query in queries.values()] == [True, False]


def test_an_empty_cell_stays_empty_under_round_and_abs(printed):
    assert printed("{{ a|round(1) }}/{{ a|abs }}/{{ b|abs }}", "", "-2") == "//2"


@pytest.mark.parametrize("template", ["{{ '%.2f'|format(CELL) }}", "{{ '{:.2f}'.format(CELL) }}"])
def test_a_number_format_names_its_remedy(printed, template):
    assert "give it |number" in printed(template.replace("CELL", "a"), "1.5")
    assert printed(template.replace("CELL", "a|number"), "1.5") == "1.50"
