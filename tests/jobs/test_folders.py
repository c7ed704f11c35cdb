"""Results can be moved with their table, and are as private as it is."""

import json
import shutil
import stat

import pytest

from tests.support.command import STAND_IN, run_command


@pytest.mark.parametrize("manifest", ["table.csv", pytest.param("t*.csv", marks=pytest.mark.slow)])
def test_a_folder_can_be_moved_or_copied_with_its_table_and_task(quick_job, tmp_path, manifest):
    project = tmp_path / "project [1]"
    project.mkdir()
    (project / "table.csv").write_text("text,note\nhello,first\n")
    (project / "task.yaml").write_text("prompt: '{{ text }}'\n")
    job = ["--manifest", manifest, "--task", "task.yaml", "--model", quick_job.model, "--output", "results"]
    run_command(*job, command=STAND_IN, cwd=project)

    def exported(folder):
        return json.loads(run_command("export", "--output", folder / "results", "--wide", command=STAND_IN).stdout)

    before = exported(project)
    moved = project.rename(tmp_path / "moved [2]")
    assert exported(moved) == before and before["predicted_text"]

    shutil.copytree(moved, project)
    (moved / "table.csv").write_text("text,note\nhello,second\n")
    assert exported(moved)["note"] == "second"

    alone = tmp_path / "alone"
    shutil.copytree(project / "results", alone / "results")
    assert exported(alone) == before


@pytest.mark.parametrize(("mode", "denied"), [(0o600, 0o077), (0o640, 0o007)])
def test_results_are_no_more_readable_than_their_manifest(quick_job, mode, denied):
    quick_job.write([{"prompt": "p", "email": "someone"}])
    quick_job.manifest.chmod(mode)
    quick_job.run()
    files = [path for path in quick_job.output.rglob("*") if path.is_file()]
    assert any(path.suffix == ".arrow" for path in files)
    for path in (quick_job.output, *files):
        assert not path.stat().st_mode & denied
        assert path.stat().st_mode & stat.S_IRGRP == mode & stat.S_IRGRP


def test_figures_need_a_manifest_that_was_edited_but_not_one_that_has_gone(quick_job):
    record = {"id": 1, "question": "q", "choices": ["a", "b"], "answer": "a"}
    quick_job.write([record])
    quick_job.run()
    quick_job.write([record | {"answer": "b"}] * 2)
    evaluate = ["evaluate", "--output", quick_job.output]
    assert "ids must be unique" in run_command(*evaluate, command=STAND_IN, status=2).stderr
    quick_job.manifest.unlink()
    assert "as they were stored" in run_command(*evaluate, command=STAND_IN).stderr
