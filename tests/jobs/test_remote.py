import json

import pytest

from tests.support.cases import quick
from tests.support.command import STAND_IN, run_command
from tests.support.stores import COMMIT, stores


@pytest.mark.parametrize("root", quick(1, ["s3://bucket", "gs://bucket", "hf://datasets/team/data"]))
def test_a_remote_file_folder_and_pattern(root, quick_job, tmp_path):
    files = {"in/a.csv": b"id,prompt\n1,p\n", "in/b.csv": b"id,prompt\n2,p\n"}
    with stores(files) as env:
        env |= {"XDG_CACHE_HOME": str(tmp_path / "cache")}

        def run(name, *flags, status=0):
            flags = "--manifest", f"{root}/{name}", "--model", quick_job.model, "--json", *flags
            return run_command(*flags, command=STAND_IN, cwd=tmp_path, env=env, status=status)

        assert json.loads(run("in/a.csv").stdout)["computed"] == 1
        assert json.loads(run("in", "--output", "a.results").stdout)["computed"] == 1
        files["in/b.csv"] += b"3,p\n"
        assert json.loads(run("in/*.csv", "--output", "a.results").stdout)["computed"] == 1
        assert f"cannot read {root}/in/c.csv" in run("in/c.csv", status=2).stderr
        if root.startswith("hf"):  # Its client is the quickest to give up.
            env["HF_HUB_OFFLINE"] = "1"
            assert "using the copy that was made earlier" in run("in/*.csv", "--output", "a.results").stderr
        else:
            run_command("export", "--output", "a.results", "--wide", "--to", f"{root}/out.jsonl", cwd=tmp_path, env=env)
            assert [json.loads(line)["id"] for line in files["out.jsonl"].splitlines()] == ["1", "2", "3"]


def test_a_remote_output_is_refused_with_the_remedy(quick_job, tmp_path):
    quick_job.write([{"id": 1, "prompt": "p"}])
    quick_job.run("--output", "s3://bucket/x", status=2, cwd=tmp_path)
    assert "export --to URL" in quick_job.log and not (tmp_path / "s3:").exists()


def test_a_model_comes_from_the_commit_that_a_mirror_serves(quick_job, tmp_path):
    with stores({path.name: path.read_bytes() for path in quick_job.model.iterdir()}) as env:
        quick_job.model = "team/mirrored"
        quick_job.write([{"id": 1, "prompt": "p"}])
        quick_job.run(env=env | {"HF_HUB_CACHE": str(tmp_path / "cache")})
    quick_job.assert_complete(1)
    assert [path.name for path in (tmp_path / "cache").glob("*/snapshots/*")] == [COMMIT]
