"""Tests how the shards of one job divide its requests between them, and agree on one model."""

from batchrun.core.shards import as_ranges
from tests.support.command import prompts, wait_until_loading


def test_shards_share_out_whole_documents_and_the_last_marks_success(quick_job):
    quick_job.write([{"id": number, "document": f"d{number}", "questions": ["a", "b", "c"]} for number in range(100)])
    computed = []
    for index in (2, 0, 1):
        assert not quick_job.succeeded
        computed.append(quick_job.run("--shard", f"{index}/3")["computed"])
        document_ids = {row["id"] for row in quick_job.rows().values()}
        assert sum(computed) == 3 * len(document_ids)
    # Result files are named after their shard, so the hash that assigns rows to shards must never change.
    assert computed == [102, 81, 117]
    quick_job.assert_complete(300)


def test_the_number_of_shards_can_change_without_recomputing(quick_job):
    quick_job.write(prompts(200))
    # Shards are ranges of one hash, so 0/2, 2/4 and 3/4 cover the whole job, and 1/3 and 4/7 overlap them.
    computed = [quick_job.run("--shard", shard)["computed"] for shard in ("1/3", "0/2", "4/7", "2/4", "3/4")]
    assert sum(computed) == 200
    quick_job.assert_complete(200)


def test_there_may_be_more_shards_than_rows(quick_job):
    quick_job.write(prompts(1))
    summaries = [quick_job.run("--shard", f"{index}/4") for index in range(4)]
    assert sum(summary["requests"] for summary in summaries) == 1
    quick_job.assert_complete(1)


def test_shard_by_keeps_a_group_in_one_shard_even_after_an_edit(quick_job):
    records = [record | {"Team": record["id"] % 10} for record in prompts(100)]  # Ten teams of ten.
    quick_job.write(records)
    num_computed = quick_job.run("--shard", "0/2", "--shard-by", "team")["computed"]
    teams = {row["metadata"] for row in quick_job.rows().values()}
    assert 0 < num_computed < 100
    assert num_computed == 10 * len(teams)

    quick_job.write([record | {"Team": "all"} for record in records])
    summaries = [quick_job.run("--shard", f"{index}/2", "--shard-by", "team") for index in range(2)]
    assert sorted(summary["requests"] for summary in summaries) == [0, 100]
    assert sum(summary["computed"] for summary in summaries) == 100 - num_computed
    quick_job.assert_complete(100)


def test_a_new_shard_with_other_weights_is_refused(quick_job):
    quick_job.write(prompts(20))
    quick_job.run("--shard", "0/2")
    (quick_job.model / "model.safetensors").write_text("other")
    quick_job.run("--shard", "1/2", status=2)
    assert "differ from this run in: weights" in quick_job.log


def test_shards_that_start_together_on_different_processors_agree_on_a_precision(quick_job, tmp_path):
    gate = tmp_path / "gate"
    quick_job.write(prompts(20))
    # These variables make the test worker prefer bf16, and block while loading until the file `gate` exists.
    slow_environment = {"NATIVE_PRECISION": "bf16", "LOAD_GATE": str(gate)}
    slow_shard = quick_job.start("--shard", "0/2", env=slow_environment, is_warm=True)
    wait_until_loading(slow_shard)  # By now it has seen an empty output, so it has not adopted any precision.
    quick_job.run("--shard", "1/2", env={"NATIVE_PRECISION": "fp32"})
    gate.touch()

    _, log = slow_shard.communicate()
    assert slow_shard.returncode == 0, log
    assert "loading again" in log
    assert len({row["fingerprint"] for row in quick_job.plain_rows()}) == 1
    quick_job.assert_complete(20)


def test_ranges_are_written_as_slurm_reads_them():
    assert as_ranges([0, 1, 2, 5, 7, 8]) == "0-2,5,7-8"
