"""Compares batchrun's results on LULUV2 checkpoints with those of the original LULUV2 runtime.

LULUV2 is a family of models that come as one pickled .pt file, and may run their layers in a second pass. The "golden"
files in tests/fixtures/lulu hold tiny checkpoints, and the logits and tokens that they should give.
"""

import argparse
import collections
import json
import logging
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import batchrun
from batchrun.core.errors import Refusal
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.scheduling.scheduler import Scheduler
from tests.support.command import JobFolder

GOLDEN = Path(__file__).parents[2] / "fixtures" / "lulu"
CASES = json.loads((GOLDEN / "expected.json").read_text())
PASS2 = GOLDEN / "two_pass.pass2.safetensors"  # The second-pass weights of the "two_pass" checkpoint.
pytestmark = pytest.mark.filterwarnings("ignore:.*(no config|no native)")


class CallsWhenUnpickled:
    """An object whose pickle asks for `function(path)` to be called."""

    def __init__(self, path, function):
        self._path = path
        self._function = function

    def __reduce__(self):
        return self._function, (self._path,)


def engine_for(name, **options):
    options.setdefault("precision", "fp32")
    if name == "two_pass":
        options.setdefault("pass2", PASS2)
    return batchrun.Engine(GOLDEN / CASES[name]["checkpoint"], **options)


@torch.inference_mode()
def assert_logits(engine, name, kind="logits", tolerance=2e-4):
    """Compare the logits at every position of the three golden prompts with the golden tensors named `kind`.

    Each prefix of a prompt is submitted as its own sequence, so it shares cached tokens with the longer ones. A forward
    pass takes only 7 tokens, so the prompts are also split across passes.
    """
    golden = load_file(GOLDEN / CASES[name]["logits"])
    network = engine._session.engine.network
    num_slots = 4000
    scheduler = Scheduler(num_slots, step_tokens=7, max_batch=7)
    cache = network.new_cache(num_slots, num_states=0)
    for index in range(3):
        token_ids = golden[f"input_ids.{index}"].tolist()
        for length, expected in enumerate(golden[f"{kind}.{index}"], 1):
            scheduler.add(expected, token_ids[:length])  # The expected logits come back as `sequence.task`.
    while not scheduler.is_idle:
        step, ready = scheduler.schedule()
        rows = network.forward(step, cache)
        if not ready:
            continue
        for sequence, logits in zip(ready, network.logits(rows), strict=True):
            torch.testing.assert_close(logits.float(), sequence.task, atol=tolerance, rtol=0)
            scheduler.finish(sequence)


@pytest.fixture(scope="module", params=list(CASES))
def case_name(request):
    return request.param


@pytest.fixture(scope="module")
def case_engine(case_name):
    return engine_for(case_name)


def test_the_shape_is_that_of_the_original_runtime(case_name, case_engine):
    config = case_engine._session.engine.network.config
    expected = CASES[case_name]["resolved"]
    assert config.hidden_size == expected["hidden_size"]
    assert config.num_layers // config.passes == expected["layers"]
    assert config.num_heads == expected["heads"]
    assert config.num_kv_heads == expected["kv_heads"]
    assert config.head_dim == expected["head_dim"]


def test_the_logits_are_those_of_the_original_runtime(case_name, case_engine):
    assert_logits(case_engine, case_name)


def test_the_generations_are_those_of_the_original_runtime(case_name, case_engine):
    case = CASES[case_name]
    for run in (*case["greedy"], case["chat"]):
        request = {"prompt": run["user"]} if "user" in run else {"prompt_token_ids": run["prompt_ids"]}
        (row,) = case_engine.run([request], max_tokens=len(run["new_ids"]), window=run["max_context"])
        assert row["token_ids"] == run["new_ids"]
        assert row["prompt_tokens"] == len(run["prompt_ids"])


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.1), ("bf16", 0.8), ("int8", 2.0)])
def test_other_precisions_stay_close(precision, tolerance):
    assert_logits(engine_for("two_pass", precision=precision), "two_pass", tolerance=tolerance)


def save_edited_copy(folder, name, change):
    """Load a golden checkpoint, edit it in place with `change`, save it in `folder`, and return the new path."""
    content = torch.load(GOLDEN / f"{name}.pt", weights_only=True)
    change(content)
    torch.save(content, folder / "model.pt")
    return folder / "model.pt"


@pytest.mark.parametrize("where", ["nested", "whole"])
def test_a_second_pass_in_the_checkpoint_is_found_and_can_be_left_out(where, tmp_path):
    def add_second_pass(content):
        """Store the second-pass weights under a separate key ("nested"), or with the model's own ("whole")."""
        if where == "nested":
            content["extras"] = {"refiner": load_file(PASS2)}
        else:
            content["model"] = {f"base.{name}": tensor for name, tensor in content["model"].items()}
            content["model"] |= load_file(PASS2)

    path = save_edited_copy(tmp_path, "two_pass", add_second_pass)
    two_passes = batchrun.Engine(path, precision="fp32", passes=None)
    one_pass = batchrun.Engine(path, precision="fp32", passes=1)
    assert_logits(two_passes, "two_pass")
    assert_logits(one_pass, "two_pass", kind="base_logits")
    assert one_pass.fingerprint != two_passes.fingerprint


def test_a_matrix_that_modules_share_is_prepared_once(monkeypatch):
    shapes = []
    linear = PlainKernels.linear

    def recording_linear(self, weight, *arguments, **keywords):
        shapes.append(tuple(weight.shape))
        return linear(self, weight, *arguments, **keywords)

    def select_plain_kernels(device, dtype, *_):
        return PlainKernels(device, dtype)

    monkeypatch.setattr(PlainKernels, "linear", recording_linear)
    monkeypatch.setattr("batchrun.runtime.loading.select_kernels", select_plain_kernels)
    engine_for("vwm_banks")
    # This checkpoint stores its matrices as products of factors. Each of these two factors is shared by six modules.
    assert shapes.count((96, 16)) == 1
    assert shapes.count((16, 16)) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file["model"].pop("model.layers.1.input_layernorm.weight"), "input_layernorm.weight is missing"),
        (lambda file: file["model"].pop("model.layers.1.mlp.up_proj.weight"), "layers.1.mlp.up_proj.weight is missing"),
        (lambda file: file["model"].update({"model.norm.weight": torch.ones(3)}), r"model.norm.weight has shape \[3\]"),
        # A file without embeddings is taken to hold only changes to another model.
        (lambda file: file["model"].pop("model.embed_tokens.weight"), "a delta"),
        (lambda file: file.pop("model"), "under the key 'model'"),
        (lambda file: file.update(args=CallsWhenUnpickled(None, os.system)), "unsafe pickle.*system"),
        (lambda file: file["model_config"].update(num_hidden_layers=1), "no place for the weight model.layers.1"),
        (lambda file: file["model_config"].update(rope_scaling={"type": "linear", "factor": 2}), "RoPE scaling"),
        (lambda file: file.pop("model_config"), "1 heads and 1 key-value heads .* do not fit .*--model-config"),
        (lambda file: file.update(second={"pass_embed": torch.ones(2, 32)}), "layer_gates is missing"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(change, message, tmp_path):
    with pytest.raises(Refusal, match=message):
        batchrun.Engine(save_edited_copy(tmp_path, "dense_tied", change))


def test_python_objects_in_the_metadata_are_never_run(tmp_path):
    objects = {"args": argparse.Namespace(out=Path("out")), "scores": np.arange(3.0), "best": np.float64(1)}
    objects |= {
        "counts": collections.defaultdict(int, a=1),
        # A FileHandler would create the file "ran" if it were constructed.
        "trap": CallsWhenUnpickled(tmp_path / "ran", logging.FileHandler),
    }
    path = save_edited_copy(tmp_path, "dense_tied", lambda content: content.update(objects))
    assert_logits(batchrun.Engine(path, precision="fp32"), "dense_tied")
    assert not (tmp_path / "ran").exists()


def test_a_missing_config_can_be_given_with_nested_rope_parameters(tmp_path):
    config = {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5, "head_dim": None}
    path = save_edited_copy(tmp_path, "dense_tied", lambda content: content.pop("model_config"))
    engine = batchrun.Engine(path, precision="fp32", model_config=config | {"rope_parameters": {"rope_theta": 1e4}})
    assert_logits(engine, "dense_tied")


def test_a_guess_at_the_heads_gets_a_warning():
    with pytest.warns(UserWarning, match="14 heads and 2 key-value heads of 4 dimensions are a guess"):
        engine_for("no_config")


def test_the_command_without_a_tokenizer_then_with_one(tmp_path):
    job = JobFolder(tmp_path, Path(shutil.copy(GOLDEN / "two_pass.pt", tmp_path)))
    golden = CASES["two_pass"]
    logits = load_file(GOLDEN / golden["logits"])
    records = [
        {"id": "ids", "prompt_token_ids": logits["input_ids.0"].tolist()},
        {"id": "text", "prompt": golden["chat"]["user"]},
    ]
    job.write(records)
    flags = ["--pass2", PASS2, "--precision", "fp32", "--max-tokens", 3]
    job.run(*flags, "--pass1-logits", status=3)  # Status 3 means that some rows failed.
    rows = job.rows()
    assert "give --tokenizer" in rows["text", None]["error"]
    ids_row = rows["ids", None]
    assert ids_row["text"] is None
    assert ids_row["executed_layers"] == 6  # The model runs its three layers twice.
    # The column "taps" lists the files of extra tensors that were saved for the row.
    first_pass = load_file(job.output / ids_row["taps"][0])["pass1_logits"]
    assert len(first_pass) == 3
    assert (first_pass[0] - logits["pass1_logits.0"][-1]).abs().max() < 2e-4

    job.run(*flags, "--tokenizer", GOLDEN / "tokenizer", status=2)
    assert "differ from this run in: tokenizer" in job.log
    job.run(*flags, "--tokenizer", GOLDEN / "tokenizer", "--on-mismatch", "recompute")
    assert job.rows()["text", None]["token_ids"] == golden["chat"]["new_ids"][:3]
