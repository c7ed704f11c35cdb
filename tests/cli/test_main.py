"""`batchrun` without a command: its refusals, how it takes several manifests, and what it imports."""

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
def test_a_bad_flag_gets_one_line_and_leaves_nothing_behind(job, flags, message):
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


def run_with(job, *manifest_flags, status=0):
    """Run the job on other manifests than its own."""
    flags = ["--model", job.model, "--output", job.output, "--json"]
    return run_command(*manifest_flags, *flags, command=STAND_IN, status=status)


def test_several_manifests_are_the_same_job_by_flags_by_the_shell_or_by_a_pattern(quick_job, two_manifests, tmp_path):
    first, second = two_manifests
    by_flags = run_with(quick_job, "--manifest", first, "--manifest", second)
    assert json.loads(by_flags.stdout)["computed"] == 4
    by_the_shell = run_with(quick_job, "--manifest", first, second)
    assert json.loads(by_the_shell.stdout)["skipped"] == 4
    by_pattern = run_with(quick_job, "--manifest", tmp_path / "?.jsonl*")
    assert json.loads(by_pattern.stdout)["skipped"] == 4


@pytest.mark.parametrize(
    ("records", "message"),
    [([{"prompt": "p"}], "c.jsonl, line 1 has no id"), (prompts(1), "a.jsonl, line 1 and c.jsonl, line 1")],
    ids=["no id", "repeated id"],
)
def test_several_manifests_need_unique_ids(quick_job, two_manifests, tmp_path, records, message):
    write_jsonl(tmp_path / "c.jsonl", records)
    assert message in run_with(quick_job, "--manifest", tmp_path / "?.jsonl*", status=2).stderr


def test_a_finished_job_and_the_commands_around_it_never_import_torch(job):
    log_imports = {"PYTHONPROFILEIMPORTTIME": "1"}
    job.write([{"id": 1, "prompt": "a", "max_tokens": 1}])
    job.run(env=log_imports)
    assert " torch\n" in job.log  # The log would show it.
    job.run(env=log_imports)
    log = job.log
    for command in ("--help", "check", "status", "export", "compact"):
        log += run_command(command, "--manifest", job.manifest, env=log_imports).stderr
    assert " torch\n" not in log
    assert " transformers\n" not in log
