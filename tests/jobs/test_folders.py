"""Tests that an output folder can be moved along with its input table, and is no more readable than that table."""

import json
import shutil
import stat

import pytest

from tests.support.command import STAND_IN, run_command


def exported_row(folder):
    """Export the folder's single result. `--wide` joins it to its row of the input table, which must be found."""
    printed = run_command("export", "--output", folder / "results", "--wide", command=STAND_IN).stdout
    return json.loads(printed)


@pytest.mark.parametrize("manifest", ["table.csv", pytest.param("t*.csv", marks=pytest.mark.slow)])
def test_a_folder_can_be_moved_or_copied_with_its_table_and_task(quick_job, tmp_path, manifest):
    project = tmp_path / "project [1]"  # The brackets must not be treated as a glob pattern.
    project.mkdir()
    (project / "table.csv").write_text("text,note\nhello,first\n")
    (project / "task.yaml").write_text("prompt: '{{ text }}'\n")
    flags = ["--manifest", manifest, "--task", "task.yaml", "--model", quick_job.model, "--output", "results"]
    run_command(*flags, command=STAND_IN, cwd=project)
    original_row = exported_row(project)
    assert original_row["predicted_text"]

    moved = project.rename(tmp_path / "moved [2]")
    assert exported_row(moved) == original_row

    # Results use the table beside them, even when there is one at the original path too.
    shutil.copytree(moved, project)
    (moved / "table.csv").write_text("text,note\nhello,second\n")
    assert exported_row(moved)["note"] == "second"

    # Results with no table beside them use the one at the original path.
    alone = tmp_path / "alone"
    shutil.copytree(project / "results", alone / "results")
    assert exported_row(alone) == original_row


@pytest.mark.parametrize(("manifest_mode", "denied_bits"), [(0o600, 0o077), (0o640, 0o007)])
def test_results_are_no_more_readable_than_their_manifest(quick_job, manifest_mode, denied_bits):
    quick_job.write([{"prompt": "p", "email": "someone"}])
    quick_job.manifest.chmod(manifest_mode)
    quick_job.run()
    files = [path for path in quick_job.output.rglob("*") if path.is_file()]
    assert any(path.suffix == ".arrow" for path in files)
    for path in (quick_job.output, *files):
        mode = path.stat().st_mode
        assert not mode & denied_bits
        assert mode & stat.S_IRGRP == manifest_mode & stat.S_IRGRP  # The group can read both or neither.


def test_evaluate_refuses_an_invalid_manifest_but_uses_stored_labels_if_it_is_deleted(quick_job):
    record = {"id": 1, "question": "q", "choices": ["a", "b"], "answer": "a"}
    quick_job.write([record])
    quick_job.run()
    evaluate = ["evaluate", "--output", quick_job.output]

    edited_record = record | {"answer": "b"}
    quick_job.write([edited_record, edited_record])
    assert "ids must be unique" in run_command(*evaluate, command=STAND_IN, status=2).stderr

    quick_job.manifest.unlink()
    assert "as they were stored" in run_command(*evaluate, command=STAND_IN).stderr
