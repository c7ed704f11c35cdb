"""Files in the shapes of public datasets give the right requests, or a message with the cause."""

import datetime
import json
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest

from batchrun.core.errors import Refusal
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from tests.support.command import run_command, write_jsonl
from tests.support.manifests import read

FILES = Path(__file__).parents[1] / "fixtures" / "users-files"
PLANET, BRIEF = {"role": "user", "content": "Name a planet."}, {"role": "system", "content": "Be brief."}
TWO = [Query(Settings(), prompt="Name a colour."), Query(Settings(), prompt="Name a tree.")]


@pytest.mark.parametrize(
    ("name", "ids", "queries"),
    [
        ("wrapped.json", ["w1", "w2"], TWO),
        ("pandas-default.json", ["d1", "d2"], TWO),
        ("nan-setting.jsonl", ["z1"], TWO[:1]),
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
def test_a_layout_with_one_reading_just_works(name, ids, queries):
    requests, warnings = read(FILES / name)
    assert [(each.id, each.query) for each in requests] == list(zip(ids, queries, strict=True))
    assert all("does not choose the model" in each for each in warnings)


def test_long_text_is_named_whatever_it_is_called_and_however_late_it_comes(tmp_path):
    records = [{"id": n, "question": "q", "notes": "short", "answer": "long " * 50} for n in range(300)]
    assert not read(write_jsonl(tmp_path / "m.jsonl", records))[1]
    records[-1]["notes"] = "long " * 20
    assert (
        "line 300: the model will not see the text in 'notes'" in read(write_jsonl(tmp_path / "m.jsonl", records))[1][0]
    )


def test_a_final_assistant_turn_is_continued_or_becomes_gold(job):
    (request,), warnings = read(FILES / "final-assistant-turn.jsonl", drop_final_message=True)
    assert (len(request.query.messages), json.loads(request.metadata), warnings) == (1, {"_gold": "The Nile."}, [])
    job.manifest = FILES / "final-assistant-turn.jsonl"
    printed = run_command("render", *job.arguments("--continue-final-message")).stdout
    assert json.loads(printed)["prompt"].endswith("<|im_start|>assistant\nThe Nile.")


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
    prompts = [json.loads(line)["prompt"] for line in run_command("render", *job.arguments()).stdout.splitlines()]
    assert [each.partition("?\n")[2].partition("\nAnswer")[0] for each in prompts] == shown
    job.run()
    rows = [row for _, row in sorted(job.rows().items())]
    assert (
        all(row["choice"] == row["choices"][row["choice_index"]] for row in rows) and "Plum" not in rows[0]["choices"]
    )
    found = json.loads(run_command("evaluate", "--output", job.output, "--json").stdout)["decisions"]
    assert found["rows"] == len(gold)
    assert found["accuracy"] == sum(row["choice_index"] == each for row, each in zip(rows, gold, strict=True)) / len(
        gold
    )


@pytest.mark.parametrize(
    ("given", "choices", "shown"),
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
def test_forms_of_options(tmp_path, given, choices, shown):
    (request,), _ = read(write_jsonl(tmp_path / "m.jsonl", [{"id": 1, "question": "q", "choices": given}]))
    assert (request.query.choices, request.query.described_options) == (choices, shown or choices)


def test_a_nested_document_and_a_missing_header(tmp_path):
    questions = write_jsonl(tmp_path / "q.jsonl", [{"id": 1, "question": "q"}])
    (request,), warnings = read(FILES / "nested-document.jsonl", questions=questions, document_field="post.body")
    assert request.query.document == "It is nine days late." and not warnings
    with pytest.raises(Refusal, match="header is missing, name the columns with --columns"):
        read(FILES / "headerless.csv", questions=questions, document_field="text")
    requests, _ = read(FILES / "headerless.csv", questions=questions, document_field="text", columns="label,text")
    assert [each.query.document for each in requests] == ["Quick delivery, well packed.", "The lid was cracked."]


@pytest.mark.parametrize(
    "content",
    [
        {"a": {"prompt": "Name a colour."}, "b": {"prompt": "Name a tree."}},
        {"columns": ["prompt"], "index": [0, 1], "data": [["Name a colour."], ["Name a tree."]]},
        {"authors": [{"name": "x"}], "rows": [{"prompt": "Name a colour."}, {"prompt": "Name a tree."}]},
    ],
)
def test_one_json_object_over_many_lines(tmp_path, content):
    (path := tmp_path / "m.json").write_text(json.dumps(content, indent=2))
    assert [each.query for each in read(path)[0]] == TWO


def test_of_two_lists_or_sheets_one_must_be_named(tmp_path):
    (path := tmp_path / "m.json").write_text(json.dumps({"train": [{"prompt": "a"}], "test": [{"prompt": "b"}]}))
    book = openpyxl.Workbook()
    for name, prompt in ("train", "a"), ("test", "b"):
        for row in (
            ["Exported today"],
            [],
            ["id", "prompt", "day", "share"],
            [7, prompt, datetime.date(2024, 2, 1), 0.1],
        ):
            (book[name] if name in book else book.create_sheet(name)).append(row)
    book.save(tmp_path / "m.xlsx")
    for each in (path, tmp_path / "m.xlsx"):
        with pytest.raises(Refusal, match="train, test; name one with --table"):
            read(each)
        (request,), _ = read(each, table="test")
        assert request.query.prompt == "b"
    assert (request.id, request.origin) == ("7", "m.xlsx, row 4")
    assert json.loads(request.metadata) == {"day": "2024-02-01", "share": "0.1"}


def test_a_folder_of_parquet_files_is_one_table(tmp_path):
    for number, query in enumerate(TWO):
        pyarrow.parquet.write_table(pa.table({"prompt": [query.prompt]}), tmp_path / f"part-{number}.parquet")
    for name in ("_SUCCESS", "README.md", ".part-0.crc"):
        (tmp_path / name).write_text("x")
    requests, warnings = read(tmp_path)
    assert [(each.id, each.query) for each in requests] == [("1", TWO[0]), ("2", TWO[1])] and not warnings


def test_system_one_bodies(job):
    questions = {
        "team": {"type": "choice", "instructions": "Which?", "criteria": {"billing": "Money", "other": None}},
        "angry": {"type": "noul", "instructions": "Angry?"},
        "urgency": {"type": "score", "criteria": ["low", "mid", "high"]},
        "bad": {"type": "noul", "instruction": "misspelt"},
    }
    body = {"model": "m", "state": {"text": "é"}, "questions": questions}
    job.write([{"id": 1} | body, {"custom_id": "2", "url": "/v1/systemone", "body": body}])
    prompts = [json.loads(x)["prompt"] for x in run_command("render", *job.arguments(), status=3).stdout.splitlines()]
    assert (
        prompts[:3] == prompts[3:] and '{"text": "é"}\n\nQuestion: Which?\nA. billing: Money\nB. other\n' in prompts[0]
    )
    assert "A. low\nB. mid\nC. high" in prompts[2]
    job.run(status=3)
    team, angry, urgency, bad = (job.rows()["2", name] for name in questions)
    assert team["choices"] == ["billing", "other"] and angry["yes_probability"] == angry["probabilities"][0]
    assert urgency["expected_value"] == pytest.approx(urgency["probabilities"][1] + 2 * urgency["probabilities"][2])
    assert "field 'instruction'" in bad["error"]
