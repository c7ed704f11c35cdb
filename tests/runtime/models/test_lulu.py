"""LULUV2 files, against what the original runtime computed."""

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
PASS2 = GOLDEN / "two_pass.pass2.safetensors"
pytestmark = pytest.mark.filterwarnings("ignore:.*(no config|no native)")


class Touching:
    """Unpickling it calls `function`."""

    def __init__(self, path, function):
        self._call = function, (path,)

    def __reduce__(self):
        return self._call


def engine_for(name, **options):
    options = {"precision": "fp32"} | ({"pass2": PASS2} if name == "two_pass" else {}) | options
    return batchrun.Engine(GOLDEN / CASES[name]["checkpoint"], **options)


@torch.inference_mode()
def assert_logits(engine, name, kind="logits", tolerance=2e-4):
    """Every position, as a branch of the longer prompts, in steps that cut them up."""
    golden, network = load_file(GOLDEN / CASES[name]["logits"]), engine._session.engine.network
    scheduler, cache = Scheduler(4000, 7, 7), network.new_cache(4000, 0)
    for index in range(3):
        for length, expected in enumerate(golden[f"{kind}.{index}"], 1):
            scheduler.add(expected, golden[f"input_ids.{index}"][:length].tolist())
    while not scheduler.is_idle:
        step, ready = scheduler.schedule()
        rows = network.forward(step, cache)
        for sequence, logits in zip(ready, network.logits(rows) if ready else [], strict=True):
            torch.testing.assert_close(logits.float(), sequence.task, atol=tolerance, rtol=0)
            scheduler.finish(sequence)


@pytest.mark.parametrize("name", CASES)
def test_every_golden_case(name):
    case, engine = CASES[name], engine_for(name)
    config, resolved = engine._session.engine.network.config, case["resolved"]
    found = (
        config.hidden_size,
        config.num_layers // config.passes,
        config.num_heads,
        config.num_kv_heads,
        config.head_dim,
    )
    assert found == tuple(resolved[key] for key in ("hidden_size", "layers", "heads", "kv_heads", "head_dim"))
    assert_logits(engine, name)
    for run in (*case["greedy"], case["chat"]):
        request = {"prompt": run["user"]} if "user" in run else {"prompt_token_ids": run["prompt_ids"]}
        (row,) = engine.run([request], max_tokens=len(run["new_ids"]), window=run["max_context"])
        assert (row["token_ids"], row["prompt_tokens"]) == (run["new_ids"], len(run["prompt_ids"]))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.1), ("bf16", 0.8), ("int8", 2.0)])
def test_other_precisions_stay_close(precision, tolerance):
    assert_logits(engine_for("two_pass", precision=precision), "two_pass", tolerance=tolerance)


def saved(folder, name, change):
    content = torch.load(GOLDEN / f"{name}.pt", weights_only=True)
    change(content)
    torch.save(content, folder / "model.pt")
    return folder / "model.pt"


@pytest.mark.parametrize("where", ["nested", "whole"])
def test_a_second_pass_in_the_checkpoint_is_found_and_can_be_left_out(where, tmp_path):
    def embed(content):
        if where == "nested":
            content["extras"] = {"refiner": load_file(PASS2)}
        else:
            content["model"] = {f"base.{name}": each for name, each in content["model"].items()} | load_file(PASS2)

    path = saved(tmp_path, "two_pass", embed)
    two, one = (batchrun.Engine(path, precision="fp32", passes=passes) for passes in (None, 1))
    assert_logits(two, "two_pass")
    assert_logits(one, "two_pass", "base_logits")
    assert one.fingerprint != two.fingerprint


def test_a_bank_is_prepared_once(monkeypatch):
    shapes, linear = [], PlainKernels.linear
    monkeypatch.setattr(
        "batchrun.runtime.loading.select_kernels", lambda device, dtype, *_: PlainKernels(device, dtype)
    )
    monkeypatch.setattr(
        PlainKernels, "linear", lambda self, w, *x: shapes.append(tuple(w.shape)) or linear(self, w, *x)
    )
    engine_for("vwm_banks")
    assert shapes.count((96, 16)) == shapes.count((16, 16)) == 1  # Each serves six modules.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["model"].pop("model.layers.1.input_layernorm.weight"), "input_layernorm.weight is missing"),
        (lambda c: c["model"].pop("model.layers.1.mlp.up_proj.weight"), "layers.1.mlp.up_proj.weight is missing"),
        (lambda c: c["model"].update({"model.norm.weight": torch.ones(3)}), r"model.norm.weight has shape \[3\]"),
        (lambda c: c["model"].pop("model.embed_tokens.weight"), "a delta"),
        (lambda c: c.pop("model"), "under the key 'model'"),
        (lambda c: c.update(args=Touching(None, os.system)), "unsafe pickle.*system"),
        (lambda c: c["model_config"].update(num_hidden_layers=1), "no place for the weight model.layers.1"),
        (lambda c: c["model_config"].update(rope_scaling={"type": "linear", "factor": 2}), "RoPE scaling"),
        (lambda c: c.pop("model_config"), "1 heads and 1 key-value heads .* do not fit .*--model-config"),
        (lambda c: c.update(second={"pass_embed": torch.ones(2, 32)}), "layer_gates is missing"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(change, message, tmp_path):
    with pytest.raises(Refusal, match=message):
        batchrun.Engine(saved(tmp_path, "dense_tied", change))


def test_python_objects_in_the_metadata_are_never_run(tmp_path):
    objects = {"args": argparse.Namespace(out=Path("out")), "scores": np.arange(3.0), "best": np.float64(1)}
    objects |= {"counts": collections.defaultdict(int, a=1), "trap": Touching(tmp_path / "ran", logging.FileHandler)}
    assert_logits(
        batchrun.Engine(saved(tmp_path, "dense_tied", lambda x: x.update(objects)), precision="fp32"), "dense_tied"
    )
    assert not (tmp_path / "ran").exists()


def test_a_config_can_be_given_or_nested_and_a_guess_is_said(tmp_path):
    config = {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5, "head_dim": None}
    path = saved(tmp_path, "dense_tied", lambda content: content.pop("model_config"))
    engine = batchrun.Engine(path, precision="fp32", model_config=config | {"rope_parameters": {"rope_theta": 1e4}})
    assert_logits(engine, "dense_tied")
    with pytest.warns(UserWarning, match="14 heads and 2 key-value heads of 4 dimensions are a guess"):
        engine_for("no_config")


def test_the_command_without_a_tokenizer_then_with_one(tmp_path):
    job, golden = JobFolder(tmp_path, Path(shutil.copy(GOLDEN / "two_pass.pt", tmp_path))), CASES["two_pass"]
    logits = load_file(GOLDEN / golden["logits"])
    records = [
        {"id": "ids", "prompt_token_ids": logits["input_ids.0"].tolist()},
        {"id": "text", "prompt": golden["chat"]["user"]},
    ]
    job.write(records)
    flags = "--pass2", PASS2, "--precision", "fp32", "--max-tokens", 3
    job.run(*flags, "--pass1-logits", status=3)
    ids, text = job.rows()["ids", None], job.rows()["text", None]
    assert (ids["text"], ids["executed_layers"]) == (None, 6) and "give --tokenizer" in text["error"]
    first_pass = load_file(job.output / ids["taps"][0])["pass1_logits"]
    assert len(first_pass) == 3 and (first_pass[0] - logits["pass1_logits.0"][-1]).abs().max() < 2e-4

    job.run(*flags, "--tokenizer", GOLDEN / "tokenizer", status=2)
    assert "differ from this run in: tokenizer" in job.log
    job.run(*flags, "--tokenizer", GOLDEN / "tokenizer", "--on-mismatch", "recompute")
    assert job.rows()["text", None]["token_ids"] == golden["chat"]["new_ids"][:3]
