import pyarrow.dataset
import pytest

import batchrun
from batchrun.core.errors import Refusal
from batchrun.io import writer
from batchrun.io.folder import OutputFolder
from batchrun.io.schema import SCHEMA


def write(folder, run_name, rows):
    parts = writer.PartWriter(folder, run_name)
    for row in rows:
        parts.add_table(pyarrow.Table.from_pylist([{"row_version": 1} | row], SCHEMA))
        parts.flush()


@pytest.fixture
def folder(tmp_path):
    folder = OutputFolder(tmp_path)
    folder.create()
    return folder


def test_the_number_of_files_follows_size_and_not_flushes(folder, monkeypatch):
    monkeypatch.setattr(writer, "PART_BYTES", 20_000)
    write(folder, "a", [{"id": str(number), "text": "x" * 1000} for number in range(50)])
    assert len(folder.parts()) == 3
    assert pyarrow.dataset.dataset(folder.path, format="arrow").to_table()["id"].to_pylist() == list(
        map(str, range(50))
    )


def test_the_highest_version_wins_and_then_the_first_part(folder):
    write(folder, "b", [{"id": "1", "text": "late"}, {"id": "2", "text": "new", "row_version": 2}])
    write(
        folder,
        "a",
        [{"id": "1", "text": "early"}, {"id": "2", "text": "old"}, {"id": "2", "question_id": "", "text": "q"}],
    )
    assert sorted(batchrun.read_results(folder.path)["text"].to_pylist()) == ["early", "new", "q"]


def test_a_newer_format_is_refused(folder):
    (folder.state / "format.json").write_text('{"format_version": 99}')
    with pytest.raises(Refusal, match="upgrade batchrun"):
        batchrun.read_results(folder.path)
