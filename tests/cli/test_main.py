"""Tests `batchrun` without a subcommand: rejecting bad arguments, reading several manifests, and its imports.

A manifest is an input file. Exit status 2 means that the command refused to start. `quick_job` and STAND_IN run the
command with a worker that answers without a model.
"""

import gzip
import json

import pytest

from tests.support.command import STAND_IN, prompts, run_command, write_jsonl


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-tokens", "0"], "--max-tokens"),
        (["--temperature", "warm"], "--temperature"),
        (["--precision", "fp8"], "--precision"),
        (["--cache-size", "lots"], "--cache-size"),
        (["--min-p", "1.5"], "--min-p: got 1.5"),
        (["--shard", "8/8"], "I from 0 to N-1"),
        (["--shard-by", "absent"], "no record"),
        (["--effort", "low"], "depth_config.json"),
        (["--placement", "full"], "needs --adapter"),
        (["--adapter", "absent"], "does not exist"),
        (["--tap-layers", "2"], "from 0 to 1"),
        (["--no-such-flag"], "--no-such-flag"),
        (["--model", "./absent"], "./absent does not exist"),
        (["--revision", "main"], "--revision"),
        (["--devices", "7,x"], "--devices"),
        (["--max-length", "99999"], "--max-length"),
    ],
)
def test_a_bad_flag_gives_a_one_line_error_and_creates_no_output(job, flags, message):
    job.write([{"id": 1, "prompt": "a"}])
    job.run(*flags, status=2)
    (line,) = [line for line in job.log.splitlines() if "loading" not in line]
    assert message in line
    assert not job.output.exists()


def test_a_missing_manifest_is_refused(job):
    job.run(status=2)
    assert "jobs.jsonl does not exist" in job.log


def test_a_folder_with_other_files_is_refused_as_the_output(job):
    job.write([{"id": 1, "prompt": "a"}])
    job.run("--output", job.manifest.parent, status=2)
    assert "is not a batchrun output" in job.log


def test_an_output_below_a_file_is_refused(job):
    job.write([{"id": 1, "prompt": "a"}])
    job.run("--output", job.manifest / "below", status=2)
    assert "jobs.jsonl/below" in job.log


@pytest.fixture
def two_manifests(tmp_path):
    plain = write_jsonl(tmp_path / "a.jsonl", prompts(3))
    compressed = tmp_path / "b.jsonl.gz"
    compressed.write_bytes(gzip.compress(b'{"id": "z", "prompt": "p"}'))
    return plain, compressed


def run_with_manifests(job, *manifest_flags, status=0):
    """Run the job with `manifest_flags` in place of its usual --manifest."""
    flags = ["--model", job.model, "--output", job.output, "--json"]
    return run_command(*manifest_flags, *flags, command=STAND_IN, status=status)


def test_repeated_flags_shell_expansion_and_a_glob_give_the_same_job(quick_job, two_manifests, tmp_path):
    first, second = two_manifests
    by_flags = run_with_manifests(quick_job, "--manifest", first, "--manifest", second)
    assert json.loads(by_flags.stdout)["computed"] == 4
    by_shell_expansion = run_with_manifests(quick_job, "--manifest", first, second)
    assert json.loads(by_shell_expansion.stdout)["skipped"] == 4
    by_pattern = run_with_manifests(quick_job, "--manifest", tmp_path / "?.jsonl*")
    assert json.loads(by_pattern.stdout)["skipped"] == 4


@pytest.mark.parametrize(
    ("records", "message"),
    [([{"prompt": "p"}], "c.jsonl, line 1 has no id"), (prompts(1), "a.jsonl, line 1 and c.jsonl, line 1")],
    ids=["no id", "repeated id"],
)
def test_several_manifests_need_unique_ids(quick_job, two_manifests, tmp_path, records, message):
    write_jsonl(tmp_path / "c.jsonl", records)
    assert message in run_with_manifests(quick_job, "--manifest", tmp_path / "?.jsonl*", status=2).stderr


def test_rerunning_or_inspecting_a_finished_job_never_imports_torch(job):
    log_imports = {"PYTHONPROFILEIMPORTTIME": "1"}  # Python then lists every import on standard error.
    job.write([{"id": 1, "prompt": "a", "max_tokens": 1}])
    job.run()
    job.run(env=log_imports)
    log = job.log
    assert " pyarrow\n" in log  # This proves that an import would be detected.
    for command in ("--help", "check", "status", "export", "compact"):
        log += run_command(command, "--manifest", job.manifest, env=log_imports).stderr
    assert " torch\n" not in log
    assert " transformers\n" not in log
