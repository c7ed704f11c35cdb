import os
import shutil
import subprocess

import psutil
import pytest

from batchrun.core.errors import Refusal
from batchrun.core.shards import WHOLE, Shard, as_ranges
from batchrun.io.folder import OutputFolder
from batchrun.jobs.job import Job
from batchrun.jobs.resume import indexing
from batchrun.jobs.slurm.tasks import shard_of_task
from batchrun.manifests import parser
from tests.support.command import prompts, wait_until


def test_shards_share_out_whole_documents_and_the_last_marks_success(quick_job):
    quick_job.write([{"id": n, "document": f"d{n}", "questions": ["a", "b", "c"]} for n in range(100)])
    computed = []
    for index in (2, 0, 1):
        assert not quick_job.succeeded
        computed.append(quick_job.run("--shard", f"{index}/3")["computed"])
        assert len({key[0] for key in quick_job.rows()}) * 3 == sum(computed)
    assert computed == [102, 81, 117]  # Stored parts are named by shard, so the hash must never change.
    quick_job.assert_complete(300)


def test_the_number_of_shards_can_change_without_recomputing(quick_job):
    quick_job.write(prompts(200))
    computed = [quick_job.run("--shard", shard)["computed"] for shard in ("1/3", "0/2", "4/7", "2/4", "3/4")]
    assert sum(computed) == 200
    quick_job.assert_complete(200)


def test_more_shards_than_rows(quick_job):
    quick_job.write(prompts(1))
    assert sum(quick_job.run("--shard", f"{index}/4")["requests"] for index in range(4)) == 1
    quick_job.assert_complete(1)


def test_shard_by_groups_flat_rows_and_follows_an_edit(quick_job):
    records = [each | {"Team": each["id"] % 10} for each in prompts(100)]
    quick_job.write(records)
    computed = quick_job.run("--shard", "0/2", "--shard-by", "team")["computed"]
    assert 0 < computed == 10 * len({row["metadata"] for row in quick_job.rows().values()}) < 100
    quick_job.write([each | {"Team": "all"} for each in records])
    runs = [quick_job.run("--shard", f"{index}/2", "--shard-by", "team") for index in range(2)]
    assert (
        sorted(run["requests"] for run in runs) == [0, 100] and sum(run["computed"] for run in runs) == 100 - computed
    )
    quick_job.assert_complete(100)


def test_a_new_shard_with_other_weights_is_refused(quick_job):
    quick_job.write(prompts(20))
    quick_job.run("--shard", "0/2")
    (quick_job.model / "model.safetensors").write_text("other")
    quick_job.run("--shard", "1/2", status=2)
    assert "differ from this run in: weights" in quick_job.log


def test_shards_that_start_together_on_unlike_processors_agree_on_a_precision(quick_job, tmp_path):
    quick_job.write(prompts(20))
    slow = quick_job.start("--shard", "0/2", env={"NATIVE_PRECISION": "bf16", "LOAD_GATE": str(tmp_path / "gate")})
    wait_until(psutil.Process(slow.pid).children)
    quick_job.run("--shard", "1/2", env={"NATIVE_PRECISION": "fp32"})
    (tmp_path / "gate").touch()
    assert "loading again" in slow.communicate()[1] and slow.returncode == 0
    assert len({row["fingerprint"] for row in quick_job.plain_rows()}) == 1
    quick_job.assert_complete(20)


@pytest.fixture
def kept_index(quick_job, monkeypatch):
    """Indexes a manifest as if it were large. Returns how to index it again, and the lines parsed from then on."""
    monkeypatch.setattr(indexing, "KEPT_FROM_BYTES", 0)
    monkeypatch.setattr("batchrun.core.stamps.CLOCK_TICK_SECONDS", 0.05)
    monkeypatch.setattr(indexing, "CLOCK_TICK_SECONDS", 0.05)
    quick_job.manifest.with_name("d.txt").write_text("old")
    quick_job.write([*prompts(200), {"id": "d", "document_path": "d.txt", "question": "q"}])

    def indexer(**defaults):
        return indexing.Indexer(Job((quick_job.manifest,), defaults=defaults))

    first = indexer()
    first.index(WHOLE)
    first.folder.create()
    first.keep()
    parsed, parse = [], parser.RecordParser.parse
    monkeypatch.setattr(parser.RecordParser, "parse", lambda *given: parsed.append(given[2]) or parse(*given))
    return indexer, parsed


def test_with_a_kept_index_a_shard_parses_only_its_own_records(kept_index, quick_job):
    indexer, parsed = kept_index
    kept = [indexer().index(Shard(index, 7)) for index in range(7)]
    assert parsed == [201]
    assert [int(each.id) + 1 for _, each in kept[0].requests([0, 1, 2])] == parsed[1:]
    shutil.rmtree(quick_job.output)
    assert [each.entries.tobytes() for each in kept] == [
        indexer().index(Shard(i, 7)).entries.tobytes() for i in range(7)
    ]


@pytest.mark.parametrize("change", ["manifest", "document", "flag", "damage"])
def test_a_kept_index_never_hides_a_change(kept_index, quick_job, change):
    indexer, _ = kept_index
    defaults = {"seed": 1} if change == "flag" else {}
    if change == "manifest":
        quick_job.manifest.write_text(quick_job.manifest.read_text().replace("p7", "q7"))
    elif change == "document":
        quick_job.manifest.with_name("d.txt").write_text("new")
    elif change == "damage":
        (path,) = quick_job.output.rglob("*.index")
        path.write_bytes(path.read_bytes()[:-500] + bytes(500))
    got = indexer(**defaults).index(WHOLE)
    shutil.rmtree(quick_job.output)
    assert got.entries.tobytes() == indexer(**defaults).index(WHOLE).entries.tobytes()


def array(ids, task, step=1):
    values = {"ID": task, "MIN": min(ids), "MAX": max(ids), "COUNT": len(ids), "STEP": step}
    return {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in values.items()}


@pytest.mark.parametrize(("ids", "step"), [(range(8), 1), (range(1, 9), 1), (range(0, 16, 4), 4)])
def test_an_array_and_its_resubmitted_subsets(tmp_path, ids, step):
    folder = OutputFolder(tmp_path)
    assert [shard_of_task(folder, array(ids, task, step)) for task in ids] == [
        Shard(i, len(ids)) for i in range(len(ids))
    ]
    for subset in ([ids[1], ids[3]], ids[2:4], [ids[3]]):
        assert shard_of_task(folder, array(subset, ids[3])) == Shard(3, len(ids))
    with pytest.raises(Refusal, match="not a part of it"):
        shard_of_task(folder, array(range(20), 4))


@pytest.mark.parametrize("ids", [[1, 3, 5, 7], [0, 6, 16, 17, 18], [2, 5]])
def test_a_first_array_with_gaps_is_refused(tmp_path, ids):
    with pytest.raises(Refusal, match="cannot be known"):
        shard_of_task(OutputFolder(tmp_path), array(ids, ids[0]))


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, WHOLE),
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_PTY_PORT": "1"}, Shard(0, 4)),
        ({"SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3"}, Shard(3, 4)),
        (array(range(3), 2) | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"}, Shard(5, 6)),
    ],
)
def test_only_a_real_step_splits_by_task(tmp_path, environment, expected):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as task:
        assert shard_of_task(OutputFolder(tmp_path), environment | {"SLURM_TASK_PID": str(task.pid)}) == expected


def test_a_shell_with_a_terminal_is_no_shard(quick_job):
    quick_job.write(prompts(20))
    step = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_PTY_PORT": "1"}
    shell = ["setsid", "--wait", "--ctty", "sh", "-c", 'SLURM_TASK_PID=$$ "$@"', "sh", *quick_job.command]
    ends = os.openpty()
    subprocess.run([*shell, *quick_job.arguments()], stdin=ends[1], env=os.environ | step, check=True, timeout=100)
    for each in ends:
        os.close(each)
    quick_job.assert_complete(20)


def test_ranges_are_written_as_slurm_reads_them():
    assert as_ranges([0, 1, 2, 5, 7, 8]) == "0-2,5,7-8"
