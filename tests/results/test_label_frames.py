"""Tests `batchrun.label`, which runs a task over a pandas DataFrame or an Arrow table and appends the answers.

It must accept columns of any type, return them unchanged, and never return the answers of a concurrent call.
"""

import datetime
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas
import pyarrow as pa
import pytest

import batchrun
from batchrun.results import label as label_module
from benchmarks.stand_in import save_empty_model
from tests.support.command import warm_client

TASK = {"document": "{{ text }}", "questions": {"gist": "Say it briefly"}}
TEXTS = ["the rent", "a river"]


@pytest.fixture
def label(tmp_path, monkeypatch):
    """Return `batchrun.label` with a fake model, whose answer is a hash of the request."""
    # The fake worker is forked from a server that has already done the slow imports. No fault is injected here.
    worker = [*warm_client("stand-ins"), "tests.support.faulty_worker"]
    monkeypatch.setattr("batchrun.jobs.workers.process.WORKER_COMMAND", worker)
    model = save_empty_model(tmp_path / "model")
    return lambda table, task=TASK, **options: batchrun.label(table, task, model=model, **options)


def unusual_frame():
    """Return a frame of two rows whose column types, column names and index are all hard to convert to Arrow."""
    ids = [uuid.UUID(int=1), uuid.UUID(int=2)]
    frame = pandas.DataFrame(
        {
            "id": ids,
            "text": TEXTS,
            "band": pandas.cut([1, 15], [0, 10, 20]),
            "span": pandas.interval_range(0, 2),
            "month": pandas.PeriodIndex(["2024-01", None], freq="M"),
            "price": [Decimal("1.50"), Decimal("NaN")],
            "huge": [Decimal("1e100"), Decimal("Infinity")],
            "mixed": [7, "n/a"],
            "broken": pandas.Series(["half \ud83d", None], dtype=object),
            "nested": [{"tags": ["\udc00"]}, {"tags": []}],
            "keyed": [{1: "a"}, {}],
            "owners": [ids, []],
            "sparse": pandas.arrays.SparseArray([0, 1]),
            "complex": [1j, 2j],
            "ratio": [Fraction(1, 3), object()],
            "vector": [np.zeros((2, 2)), np.ones((2, 2))],
            "half": np.array([1, 2], np.float16),
            "raw": [b"\xff", b""],
            "wait": pandas.to_timedelta([1, None], unit="ns"),
            "when": pandas.to_datetime([1, None], unit="ns", utc=True),
            "clock": [datetime.time(1), None],
            "far": np.array(["20000-01-01", "2000-01-01"], "datetime64[s]"),
            "kinds": pandas.Categorical([1, "a"]),
            "count": pandas.array([2**62 + 1, None], "Int64"),
            "big": [2**70, 1],
            1: [1, 2],
            "1": [3, 4],
            ("a", "b"): [5, 6],
            None: [7, 8],
        }
    )
    frame.index = pandas.MultiIndex.from_arrays([[1, 1], ["a", "a"]], names=["key", "key"])
    frame.attrs = {"source": "survey"}
    return frame


def test_unused_columns_of_any_type_change_nothing_and_come_back(label, tmp_path):
    frame = unusual_frame()
    labelled = label(frame, output=tmp_path / "out")
    num_input_columns = len(frame.columns)
    assert list(labelled.columns[num_input_columns:]) == ["gist_text", "gist_truncated"]
    pandas.testing.assert_frame_equal(labelled.iloc[:, :num_input_columns], frame)
    assert labelled.attrs == frame.attrs
    stored_ids = batchrun.read_results(tmp_path / "out")["id"].to_pylist()
    assert sorted(stored_ids) == [str(value) for value in frame["id"]]

    # An Arrow table with the same ids and texts gets the same answers.
    ids = pa.array([value.bytes for value in frame["id"]], pa.uuid())
    table = pa.table([ids, pa.array(TEXTS), pa.array([1, 2]), pa.array([3, 4])], ["id", "text", "twice", "twice"])
    again = label(table, output=tmp_path / "out")
    assert again.select(range(4)) == table
    assert again["gist_text"].to_pylist() == list(labelled["gist_text"])


def test_a_template_formats_cells_as_pandas_prints_them(label, tmp_path):
    task = TASK | {"id": "price", "document": "{{ band }} {{ span }} {{ month }} {{ broken }}"}
    labelled = label(unusual_frame()[:1], task, output=tmp_path / "out")
    # Equal answers mean equal prompts. The lone surrogate in "broken" must become the replacement character U+FFFD.
    as_text = pandas.DataFrame({"id": ["1.50"], "text": ["(0, 10] (0, 1] 2024-01 half \ufffd"]})
    assert label(as_text, output=tmp_path / "out")["gist_text"][0] == labelled["gist_text"].iloc[0]


def test_multi_index_columns_are_preserved(label):
    columns = pandas.MultiIndex.from_tuples([("score", "mean"), ("score", "max")], names=["what", "how"])
    frame = pandas.DataFrame([[1, 2], [3, 4]], index=pandas.Index(TEXTS, name="text"), columns=columns)
    labelled = label(frame)
    pandas.testing.assert_frame_equal(labelled.iloc[:, :2], frame)
    assert labelled["gist_text"].nunique() == 2


def test_a_repeated_name_that_the_task_uses_is_refused(label):
    with pytest.raises(batchrun.Refusal, match=r"text \(column 1\), text \(column 2\)"):
        label(pandas.DataFrame([TEXTS], columns=["text", "text"]))


def test_calls_with_one_output_take_turns(label, tmp_path):
    frames = [pandas.DataFrame({"text": [text]}) for text in TEXTS]
    both_are_ready = threading.Barrier(2)

    def label_concurrently(frame):
        both_are_ready.wait()
        return label(frame, output=tmp_path / "out")["gist_text"][0]

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(label_concurrently, frames))
    assert together == list(label(pandas.concat(frames))["gist_text"])


def test_without_file_locks_a_call_is_refused_if_another_used_its_output(label, tmp_path, monkeypatch):
    def unsupported_flock(*_):
        raise OSError("Function not implemented")

    run_job = label_module.run_job

    def run_after_another_call(job, signals):
        """Let a second call use the same output just before the first call's job starts."""
        monkeypatch.setattr(label_module, "run_job", run_job)
        label(pandas.DataFrame({"text": ["other", "texts"]}), output=tmp_path / "out")
        return run_job(job, signals)

    monkeypatch.setattr(label_module.fcntl, "flock", unsupported_flock)
    monkeypatch.setattr(label_module, "run_job", run_after_another_call)
    with pytest.raises(batchrun.Refusal, match="give each table an output of its own"):
        label(pandas.DataFrame({"text": TEXTS}), output=tmp_path / "out")


def test_an_error_says_the_table_instead_of_the_path_of_its_internal_copy(label):
    with pytest.raises(batchrun.Refusal, match=r"^the table has no column"):
        label(pandas.DataFrame({"other": ["a"]}))
