"""Tests the back end for lm-evaluation-harness against that tool's own `hf` back end, on local task files."""

import json
import os
import signal
import subprocess
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

from batchrun.core.errors import Refusal
from batchrun.harness.arguments import read_arguments
from batchrun.harness.generation import sampling_settings
from benchmarks.harness import results_in
from benchmarks.harness_tasks import write_tasks
from tests.support.command import COMMAND, run_command, wait_until
from tests.support.models import edit_json, prose, save_model

TASKS = ["choices", "choices_fixed", "perplexity", "generation"]


def questions(count):
    return [
        {
            "question": prose(seed, 6),
            "choices": [prose(seed + option, 1 + option) for option in range(4)],
            "answer": "B",
        }
        for seed in range(count)
    ]


@pytest.fixture
def tasks_folder(tmp_path):
    return write_tasks(tmp_path, questions(8), [prose(0, 5), prose(1, 400)])


def evaluate(back_end, tasks_folder, model_args, **options):
    """Return the harness's results for all the tasks, with every request's answer."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    import batchrun.harness.model  # noqa: F401

    manager = TaskManager(include_path=str(tasks_folder), include_defaults=False)
    options = {"tasks": TASKS, "device": "cpu", "bootstrap_iters": 0} | options
    return simple_evaluate(back_end, model_args=model_args, task_manager=manager, **options)


@pytest.mark.parametrize(
    ("tokenizer", "model_args", "options"),
    [
        # The length cuts the start of the few-shot prompts, and gives the longer text several windows.
        ("bytes", {"max_length": 128}, {}),
        ("pieces", {}, {"apply_chat_template": True, "system_instruction": "the river", "num_fewshot": None}),
        pytest.param("bytes", {"add_bos_token": True, "think_end_token": "e"}, {}, marks=pytest.mark.slow),
        pytest.param("pieces", {"add_bos_token": False, "prefix_token_id": 9}, {}, marks=pytest.mark.slow),
    ],
)
def test_every_answer_equals_that_of_the_hf_back_end(
    tokenizer, model_args, options, tasks_folder, tmp_path, warm_workers
):
    model = save_model(tmp_path / "model", tokenizer=tokenizer)
    edit_json(model / "generation_config.json", repetition_penalty=1.3)  # transformers applies it even when greedy.
    model_args = model_args | {"pretrained": str(model), "dtype": "float32"}
    expected = evaluate("hf", tasks_folder, model_args, **options)
    ours = evaluate("batchrun", tasks_folder, model_args | {"output": str(tmp_path / "jobs")}, **options)

    for task in TASKS:
        for name, value in expected["results"][task].items():
            assert ours["results"][task][name] == (pytest.approx(value, rel=1e-5) if type(value) is not str else value)
        for sample, expected_sample in zip(ours["samples"][task], expected["samples"][task], strict=True):
            assert sample["arguments"] == expected_sample["arguments"]
            for (answer,), (expected_answer,) in zip(sample["resps"], expected_sample["resps"], strict=True):
                if task.startswith("choices"):
                    assert answer == (pytest.approx(expected_answer[0], abs=1e-3), expected_answer[1])
                else:
                    assert answer == (
                        pytest.approx(expected_answer, abs=1e-3) if task == "perplexity" else expected_answer
                    )
    assert len(ours["config"]["batchrun_fingerprints"]) == 1


def command_arguments(model, tasks_folder, output, *model_args):
    model_args = ",".join([f"pretrained={model}", "dtype=float32", f"output={output / 'jobs'}", *model_args])
    files = ["--include_path", tasks_folder, "--output_path", output, "--log_samples"]
    return ["lm-eval", "--model", "hf", "--model_args", model_args, "--tasks", "choices", *map(str, files)]


def test_the_command_writes_the_harnesss_own_files(tiny_model, tasks_folder, tmp_path):
    process = run_command(*command_arguments(tiny_model, tasks_folder, tmp_path / "out"))
    assert "|choices|" in process.stdout.replace(" ", "")
    metrics, answers = results_in(tmp_path / "out", "choices")
    assert len(answers) == 8 * 4
    assert 0 <= metrics["acc,none"] <= 1
    (results_file,) = (tmp_path / "out").glob("*/results_*.json")
    assert json.loads(results_file.read_text())["config"]["model"] == "batchrun"


@pytest.mark.slow
def test_neither_a_kill_nor_the_batch_size_changes_an_answer(smol, tmp_path):
    tasks_folder = write_tasks(tmp_path, questions(100), ["the"])
    run_command(*command_arguments(smol, tasks_folder, tmp_path / "whole"))

    killed = tmp_path / "killed"
    arguments = [*command_arguments(smol, tasks_folder, killed, "max_batch=3", "step_tokens=100"), "--batch_size", "7"]
    process = subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.DEVNULL, start_new_session=True)
    wait_until(lambda: list(killed.glob("jobs/*/requests.results/*.arrow")))
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    log = run_command(*arguments).stderr
    assert " 0 computed" not in log
    assert " 0 already done" not in log
    assert results_in(killed, "choices") == results_in(tmp_path / "whole", "choices")


def test_repeats_are_sampled_apart_and_follow_the_seed(tiny_model, tasks_folder, tmp_path, warm_workers):
    task_file = tasks_folder / "generation.yaml"
    task_file.write_text(task_file.read_text() + "repeats: 2\n")

    def samples(seed):
        model_args = {"pretrained": str(tiny_model), "output": str(tmp_path / "jobs")}
        sampling = {"gen_kwargs": {"do_sample": True, "temperature": 1}, "torch_random_seed": seed}
        results = evaluate("batchrun", tasks_folder, model_args, tasks=["generation"], limit=1, **sampling)
        return results["samples"]["generation"][0]["resps"][0]

    assert len({*samples(1), *samples(2)}) == 4


def test_the_entry_point_names_the_registered_back_end():
    from lm_eval.api.registry import get_model

    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    ((name, target),) = project["entry-points"]["lm_eval.models"].items()
    assert EntryPoint(name, target, "lm_eval.models").load() is get_model(name)


def test_arguments_become_the_settings_of_a_job():
    own = {"cache_size": "1GB", "devices": "0+2", "engine_option": "a=1+b=2"}
    job, _ = read_arguments({"pretrained": "m", "dtype": "bfloat16", "device": "cuda:0", "batch_size": "auto"} | own)
    assert (job.precision, job.devices, job.engine.cache_bytes) == ("bf16", "0,2", 10**9)
    assert job.engine.engine_option == ("a=1", "b=2")
    assert read_arguments({"pretrained": "m", "device": "cuda:0"})[0].devices is None
    assert read_arguments({"pretrained": "m", "device": "cuda:1"})[0].devices == "1"


@pytest.mark.parametrize("arguments", [{"load_in_4bit": True}, {"dtype": "int4"}, {"enable_thinking": True}])
def test_an_argument_that_cannot_be_honoured_is_refused(arguments):
    with pytest.raises(Refusal, match=next(iter(arguments))):
        read_arguments({"pretrained": "m"} | arguments)


def test_beam_search_is_refused_wherever_it_is_asked_for():
    greedy = {"do_sample": False}
    with pytest.raises(Refusal, match="num_beams in the task's"):
        sampling_settings(greedy | {"num_beams": 4}, {})
    with pytest.raises(Refusal, match="num_beams in the model's"):
        sampling_settings(greedy, {"num_beams": 4})
    assert sampling_settings(greedy | {"num_beams": 1}, {"num_beams": 4, "top_k": 5}) == {}
