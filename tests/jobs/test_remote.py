"""Tests manifests, exports and models at URLs.

`stores(files)` starts a local mock of S3, Google Cloud Storage and the Hugging Face hub that serves the dict `files`,
and yields the environment variables that point clients at it. Exit status 2 means that the run was refused.
"""

import json

import pytest

from batchrun.core.errors import Refusal
from batchrun.core.remote import file_system
from tests.support.cases import slow_after
from tests.support.command import STAND_IN, run_command
from tests.support.stores import COMMIT, FORBIDDEN, stores


@pytest.mark.parametrize("root", slow_after(1, ["s3://bucket", "gs://bucket", "hf://datasets/team/data"]))
def test_a_remote_file_folder_and_glob_resume_the_same_output(root, quick_job, tmp_path):
    files = {"in/a.csv": b"id,prompt\n1,p\n", "in/b.csv": b"id,prompt\n2,q\n"}
    with stores(files) as env:
        env["XDG_CACHE_HOME"] = str(tmp_path / "cache")

        def run(name, *flags, status=0):
            arguments = ["--manifest", f"{root}/{name}", "--model", quick_job.model, "--json", *flags]
            return run_command(*arguments, command=STAND_IN, cwd=tmp_path, env=env, status=status)

        def num_computed(name, *flags):
            return json.loads(run(name, *flags).stdout)["computed"]

        assert num_computed("in/a.csv") == 1  # Its output is a.results, in the working folder.
        assert num_computed("in", "--output", "a.results") == 1
        files["in/b.csv"] += b"3,r\n"
        assert num_computed("in/*.csv", "--output", "a.results") == 1
        assert f"cannot read {root}/in/c.csv" in run("in/c.csv", status=2).stderr

        supports_uploads = not root.startswith("hf")
        if supports_uploads:
            run_command("export", "--output", "a.results", "--wide", "--to", f"{root}/out.jsonl", cwd=tmp_path, env=env)
            assert [json.loads(line)["id"] for line in files["out.jsonl"].splitlines()] == ["1", "2", "3"]


@pytest.mark.parametrize("root", slow_after(1, ["hf://datasets/team/data", "s3://bucket"]))
@pytest.mark.slow
def test_only_a_compute_node_without_a_network_uses_an_earlier_copy(root, tiny_model, quick_job, tmp_path):
    files = {"in/a.csv": b"id,prompt\n1,p\n"}
    paths = ["--manifest", f"{root}/in/a.csv", "--output", tmp_path / "out"]
    in_slurm_job = {"SLURM_JOB_ID": "7"}

    def log_of_run(env, status):
        return run_command(*paths, "--model", quick_job.model, command=STAND_IN, env=env, status=status).stderr

    with stores(files) as env:
        env["XDG_CACHE_HOME"] = str(tmp_path / "cache")
        # `submit` downloads a copy of the manifest, for compute nodes that have no network.
        run_command("submit", *paths, "--model", tiny_model, "--shards", 1, "--dry-run", env=env)
        # Make the mock deny every request. The network still works, so the run must not fall back on the copy.
        files[FORBIDDEN] = b""
        assert "cannot read" in log_of_run(env | in_slurm_job, status=2)

    env["HF_HUB_OFFLINE"] = "1"  # The mock has now stopped. Without this, the hub client would keep retrying.
    assert "cannot read" in log_of_run(env, status=2)
    assert "the copy that `batchrun submit` made" in log_of_run(env | in_slurm_job, status=0)


@pytest.mark.parametrize(
    "url",
    [
        "https://me:se/cr@t@example.invalid/a.csv",
        "https://example.invalid/a.csv?signature=se/cr@t",
        "s3://key:se/cr@t@bucket/a.csv",
    ],
)
def test_a_secret_in_a_url_is_not_echoed(url):
    with pytest.raises(Refusal, match="cannot read") as refusal, file_system(url, "read"):
        pass
    assert "se/cr" not in str(refusal.value)


def test_a_remote_output_is_refused_with_the_remedy(quick_job, tmp_path):
    quick_job.write([{"id": 1, "prompt": "p"}])
    quick_job.run("--output", "s3://key:secret@bucket/x", status=2, cwd=tmp_path)
    assert "secret" not in quick_job.log
    assert "export --to URL" in quick_job.log
    assert not (tmp_path / "s3:").exists()


def test_a_model_comes_from_the_commit_that_a_mirror_serves(quick_job, tmp_path):
    model_files = {path.name: path.read_bytes() for path in quick_job.model.iterdir()}
    hub_cache = tmp_path / "cache"
    # For this repository, the mock's API names a commit whose files it lacks, as a mirror that lags behind can do.
    quick_job.model = "team/mirrored"
    quick_job.write([{"id": 1, "prompt": "p"}])
    with stores(model_files) as env:
        quick_job.run(env=env | {"HF_HUB_CACHE": str(hub_cache)})
    quick_job.assert_complete(1)
    assert [path.name for path in hub_cache.glob("*/snapshots/*")] == [COMMIT]
