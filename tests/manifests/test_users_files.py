"""Tests that files laid out like public datasets give the right requests, or an error that names the cause.

A "gold" value is a row's known right answer. "System One" is a request format with a `state` (the input) and typed
questions, where the type "noul" is a yes-or-no proposition. docs/reference/manifests.md describes it.
"""

import datetime
import json
from pathlib import Path
from types import SimpleNamespace

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest

from batchrun.core.errors import Refusal
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from tests.support.command import JobFolder, run_command, write_jsonl
from tests.support.manifests import read

FILES = Path(__file__).parents[1] / "fixtures" / "users-files"
PLANET = {"role": "user", "content": "Name a planet."}
BRIEF = {"role": "system", "content": "Be brief."}
TWO_QUERIES = [Query(Settings(), prompt="Name a colour."), Query(Settings(), prompt="Name a tree.")]


@pytest.mark.parametrize(
    ("name", "ids", "queries"),
    [
        ("wrapped.json", ["w1", "w2"], TWO_QUERIES),
        ("pandas-default.json", ["d1", "d2"], TWO_QUERIES),
        ("nan-setting.jsonl", ["z1"], TWO_QUERIES[:1]),
        ("options-object.jsonl", ["o1"], [Query(Settings(), question="Which is a fish?", choices=["Carp", "Crow"])]),
        ("python-list-cell.csv", ["c1"], [Query(Settings(), question="Which is red?", choices=["a lime", "a cherry"])]),
        ("responses-batch.jsonl", ["b1"], [Query(Settings(max_tokens=8, temperature=1), messages=[BRIEF, PLANET])]),
        (
            "instruction-and-conversations.jsonl",
            ["a1", "s1"],
            [
                Query(Settings(), prompt="Translate to French.\n\nGood morning."),
                Query(Settings(), messages=[BRIEF, PLANET]),
            ],
        ),
        (
            "other-vendors-batch.jsonl",
            ["v1", "v2"],
            [
                Query(Settings(system="Be brief.", max_tokens=8, temperature=1), messages=[PLANET]),
                Query(Settings(max_tokens="all", temperature=1), messages=[PLANET]),
            ],
        ),
    ],
)
def test_an_unambiguous_layout_needs_no_flags(name, ids, queries):
    requests, warnings = read(FILES / name)
    assert [request.id for request in requests] == ids
    assert [request.query for request in requests] == queries
    # The only acceptable warning is that a request's `model` field is ignored.
    assert all("does not choose the model" in warning for warning in warnings)


def test_unused_long_text_gets_a_warning_even_in_the_last_record(tmp_path):
    # The long "answer" gets no warning, because a field of that name is taken for the gold value.
    records = [{"id": number, "question": "q", "notes": "short", "answer": "long " * 50} for number in range(300)]
    _, warnings = read(write_jsonl(tmp_path / "m.jsonl", records))
    assert not warnings

    records[-1]["notes"] = "long " * 20
    _, warnings = read(write_jsonl(tmp_path / "m.jsonl", records))
    assert "line 300: the model will not see the text in 'notes'" in warnings[0]


def rendered_prompts(job, *flags, status=0):
    """Return the prompts that `batchrun render` prints. `status` is the expected exit status."""
    printed = run_command("render", *job.arguments(*flags), status=status).stdout
    return [json.loads(line)["prompt"] for line in printed.splitlines()]


def test_a_final_assistant_turn_can_become_the_gold_answer():
    (request,), warnings = read(FILES / "final-assistant-turn.jsonl", drop_final_message=True)
    assert len(request.query.messages) == 1
    assert json.loads(request.metadata) == {"_gold": "The Nile."}
    assert warnings == []


def test_a_final_assistant_turn_can_be_continued(job):
    job.manifest = FILES / "final-assistant-turn.jsonl"
    (prompt,) = rendered_prompts(job, "--continue-final-message")
    assert prompt.endswith("<|im_start|>assistant\nThe Nile.")


def listed_options(prompt):
    """Return the lines between the question and the instruction to answer."""
    _, _, after_question = prompt.partition("?\n")
    options, _, _ = after_question.partition("\nAnswer")
    return options


@pytest.mark.parametrize(
    ("name", "shown", "gold"),
    [
        (
            "prelettered-options.jsonl",
            ["A. Leek\nB. Plum\nC. Kale", "A. Wren\nB. Newt", "A. A. Christie\nB. J. Austen"],
            [1, 0, 0],
        ),
        ("nested-choices.jsonl", ["A. ice\nB. steel", "A. sand\nB. helium"], [0, 1]),
    ],
)
def test_options_are_lettered_once_and_their_gold_values_match(job, name, shown, gold):
    job.manifest.write_bytes((FILES / name).read_bytes())
    assert [listed_options(prompt) for prompt in rendered_prompts(job)] == shown

    job.run()
    rows = [row for _, row in sorted(job.rows().items())]
    assert all(row["choice"] == row["choices"][row["choice_index"]] for row in rows)
    assert "Plum" not in rows[0]["choices"]  # The choices stay as they were written, with their letters.

    metrics = json.loads(run_command("evaluate", "--output", job.output, "--json").stdout)["decisions"]
    num_correct = sum(row["choice_index"] == gold_index for row, gold_index in zip(rows, gold, strict=True))
    assert metrics["rows"] == len(gold)
    assert metrics["accuracy"] == num_correct / len(gold)


@pytest.mark.parametrize(
    ("written", "choices", "shown"),
    [
        ("['a b' \"c's\"\n 'd']", ["a b", "c's", "d"], None),
        (["1.5", "2.5"], ["1.5", "2.5"], None),
        ([0.5, 2, None], ["0.5", "2"], None),
        (["1) x", "2) y"], ["1) x", "2) y"], ["x", "y"]),
        ([{"label": "A", "text": "x"}, {"label": "B", "text": "y"}], ["x", "y"], None),
        ({"A": "x", "B": "y", "C": None}, ["x", "y"], None),
        ({"cat": "It purrs", "dog": None}, ["cat", "dog"], ["cat: It purrs", "dog"]),
    ],
)
def test_each_form_of_options_gives_a_list_of_choices(tmp_path, written, choices, shown):
    # `shown` is how the prompt lists the options, or None if that is the same as `choices`.
    (request,), _ = read(write_jsonl(tmp_path / "m.jsonl", [{"id": 1, "question": "q", "choices": written}]))
    assert request.query.choices == choices
    assert request.query.described_options == (shown or choices)


@pytest.fixture
def questions(tmp_path):
    return write_jsonl(tmp_path / "q.jsonl", [{"id": 1, "question": "q"}])


def test_the_document_can_be_a_nested_field(questions):
    (request,), warnings = read(FILES / "nested-document.jsonl", questions=questions, document_field="post.body")
    assert request.query.document == "It is nine days late."
    assert not warnings


def test_a_table_without_a_header_is_refused_until_its_columns_are_named(questions):
    with pytest.raises(Refusal, match="header is missing, name the columns with --columns"):
        read(FILES / "headerless.csv", questions=questions, document_field="text")
    requests, _ = read(FILES / "headerless.csv", questions=questions, document_field="text", columns="label,text")
    assert [request.query.document for request in requests] == ["Quick delivery, well packed.", "The lid was cracked."]


@pytest.mark.parametrize(
    "content",
    [
        {"a": {"prompt": "Name a colour."}, "b": {"prompt": "Name a tree."}},
        {"columns": ["prompt"], "index": [0, 1], "data": [["Name a colour."], ["Name a tree."]]},
        {"authors": [{"name": "x"}], "rows": [{"prompt": "Name a colour."}, {"prompt": "Name a tree."}]},
    ],
)
def test_one_json_object_over_many_lines_is_a_table(tmp_path, content):
    path = tmp_path / "m.json"
    path.write_text(json.dumps(content, indent=2))
    requests, _ = read(path)
    assert [request.query for request in requests] == TWO_QUERIES


def save_two_lists(folder):
    path = folder / "m.json"
    path.write_text(json.dumps({"train": [{"prompt": "a"}], "test": [{"prompt": "b"}]}))
    return path


def save_two_sheets(folder):
    book = openpyxl.Workbook()
    for name, prompt in {"train": "a", "test": "b"}.items():
        sheet = book.create_sheet(name)
        sheet.append(["Exported today"])
        sheet.append([])
        sheet.append(["id", "prompt", "day", "share"])
        sheet.append([7, prompt, datetime.date(2024, 2, 1), 0.1])
    path = folder / "m.xlsx"
    book.save(path)
    return path


@pytest.mark.parametrize("save", [save_two_lists, save_two_sheets])
def test_a_file_with_two_lists_or_sheets_needs_the_table_flag(tmp_path, save):
    path = save(tmp_path)
    with pytest.raises(Refusal, match="train, test; name one with --table"):
        read(path)
    (request,), _ = read(path, table="test")
    assert request.query.prompt == "b"


def test_a_sheets_cells_are_read_as_text_from_below_its_title(tmp_path):
    (request,), _ = read(save_two_sheets(tmp_path), table="test")
    assert request.id == "7"
    assert request.origin == "m.xlsx, row 4"
    assert json.loads(request.metadata) == {"day": "2024-02-01", "share": "0.1"}


def test_a_folder_of_parquet_files_is_one_table(tmp_path):
    for number, query in enumerate(TWO_QUERIES):
        pyarrow.parquet.write_table(pa.table({"prompt": [query.prompt]}), tmp_path / f"part-{number}.parquet")
    for name in ("_SUCCESS", "README.md", ".part-0.crc"):
        (tmp_path / name).write_text("x")
    requests, warnings = read(tmp_path)
    assert [request.id for request in requests] == ["1", "2"]
    assert [request.query for request in requests] == TWO_QUERIES
    assert not warnings


@pytest.fixture(scope="module")
def system_one(tmp_path_factory, tiny_model):
    """Run one System One request twice, as a plain record and as an OpenAI batch line. Return the prompts and rows."""
    questions = {
        "team": {"type": "choice", "instructions": "Which?", "criteria": {"billing": "Money", "other": None}},
        "angry": {"type": "noul", "instructions": "Angry?"},
        "urgency": {"type": "score", "criteria": ["low", "mid", "high"]},
        "bad": {"type": "noul", "instruction": "misspelt"},
    }
    body = {"model": "m", "state": {"text": "é"}, "questions": questions}
    job = JobFolder(tmp_path_factory.mktemp("system-one"), tiny_model)
    job.write([{"id": 1} | body, {"custom_id": "2", "url": "/v1/systemone", "body": body}])
    # The question "bad" misspells "instructions". It gives an error row and no prompt, and so the exit status is 3.
    prompts = rendered_prompts(job, status=3)
    job.run(status=3)
    return SimpleNamespace(prompts=prompts, rows=job.rows())


def test_a_system_one_body_means_the_same_in_a_batch_line(system_one):
    assert system_one.prompts[:3] == system_one.prompts[3:]


def test_a_system_one_choice_shows_the_state_and_the_descriptions(system_one):
    assert '{"text": "é"}\n\nQuestion: Which?\nA. billing: Money\nB. other\n' in system_one.prompts[0]
    assert system_one.rows["2", "team"]["choices"] == ["billing", "other"]


def test_a_system_one_proposition_gives_the_probability_of_yes(system_one):
    row = system_one.rows["2", "angry"]
    assert row["yes_probability"] == row["probabilities"][0]


def test_a_system_one_score_shows_its_levels_and_gives_their_expected_value(system_one):
    assert "A. low\nB. mid\nC. high" in system_one.prompts[2]
    row = system_one.rows["2", "urgency"]
    _, mid, high = row["probabilities"]
    assert row["expected_value"] == pytest.approx(mid + 2 * high)  # The three levels count as 0, 1 and 2.


def test_a_misspelt_key_of_a_system_one_question_is_an_error_row(system_one):
    assert "field 'instruction'" in system_one.rows["2", "bad"]["error"]
