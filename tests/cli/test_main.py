import pytest

from tests.support.command import run_command


@pytest.mark.parametrize(
    ("flags", "said"),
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
def test_a_bad_flag_gets_one_line_and_leaves_nothing_behind(job, flags, said):
    job.write([{"id": 1, "prompt": "a"}])
    job.run(*flags, status=2)
    (line,) = (line for line in job.log.splitlines() if "loading" not in line)
    assert said in line and not job.output.exists()


def test_bad_paths_are_refused(job):
    job.run(status=2)
    assert "jobs.jsonl does not exist" in job.log
    job.write([{"id": 1, "prompt": "a"}])
    job.run("--output", job.manifest.parent, status=2)
    assert "is not a batchrun output" in job.log
    job.run("--output", job.manifest / "below", status=2)
    assert "jobs.jsonl/below" in job.log


def test_a_finished_job_and_the_commands_around_it_never_import_torch(job):
    tracing = {"PYTHONPROFILEIMPORTTIME": "1"}
    job.write([{"id": 1, "prompt": "a", "max_tokens": 1}])
    job.run(env=tracing)
    assert " torch\n" in job.log
    job.run(env=tracing)
    for command in ("--help", "check", "status", "export", "compact"):
        job.log += run_command(command, "--manifest", job.manifest, env=tracing).stderr
    assert " torch\n" not in job.log and " transformers\n" not in job.log
