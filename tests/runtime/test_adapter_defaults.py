"""Tests that a LoRA adapter in a PEFT folder runs as it was trained, and that results of earlier releases stay valid.

An adapter's "placement" says which tokens it acts on: all ("full"), or those after the document ("question"). Earlier
releases used "question" for every adapter, and did not read the folder's own tokenizer and chat template.

The "model identity" is what an output folder or a linear probe records about its model, so that a change is detected.
"""

import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoTokenizer

import batchrun
from batchrun.checkpoints.adapter_files import find_adapter
from batchrun.checkpoints.checkpoint import find_checkpoint
from batchrun.checkpoints.head_file import ProbeFile
from batchrun.core.errors import Refusal
from batchrun.core.settings.table import DEFAULT_MODEL
from batchrun.io.folder import OutputFolder
from batchrun.jobs.command_line import job_from
from batchrun.jobs.resume.adapter_defaults import apply_adapter_defaults
from batchrun.jobs.resume.model_identity import facts_for_probes, initial_model_identity, load_config_for
from batchrun.runtime.prompts.tokenizer_files import load_tokenizer
from tests.support.command import run_command
from tests.support.engines import Reference
from tests.support.models import edit_json, prose, tokenizer_of

TEMPLATE = "{% for m in messages %}{{ m.role }} signed {{ m.content }}{{ eos_token }}{% endfor %}Answer"
REQUEST = {"id": 1, "document": prose(0, 30), "question": "the rent", "max_tokens": 6}


@pytest.fixture
def adapter(tiny_model, tmp_path):
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(Reference(tiny_model).model, config).save_pretrained(tmp_path / "lora")
    return tmp_path / "lora"


def add_tokenizer(adapter):
    """Save a tokenizer as a trainer does. Its chat template and EOS token differ from the base model's."""
    tokenizer = copy.deepcopy(tokenizer_of("bytes"))
    tokenizer.chat_template = TEMPLATE
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(adapter)


def load_config_with(model, **settings):
    """Return the load config of a job with these settings and no output yet."""
    job = job_from({"manifest": [], "model": str(model)} | settings)
    return load_config_for(job, None)


def identity_of(model, **settings):
    return initial_model_identity(load_config_with(model, **settings), "fp32")


def test_a_peft_folder_answers_as_peft_does_with_the_folders_tokenizer(tiny_model, adapter):
    add_tokenizer(adapter)
    (row,) = batchrun.Engine(tiny_model, adapter=adapter, precision="fp32").run([REQUEST])

    message = {"role": "user", "content": f"Document:\n{REQUEST['document']}\n\nQuestion: the rent"}
    inputs = AutoTokenizer.from_pretrained(adapter).apply_chat_template([message], return_tensors="pt")
    reference = PeftModel.from_pretrained(Reference(tiny_model).model, adapter)
    written = reference.generate(**inputs, max_new_tokens=6, do_sample=False, eos_token_id=[0, 2])
    assert row["prompt_tokens"] == inputs["input_ids"].shape[1]
    assert row["token_ids"] == written[0, row["prompt_tokens"] :].tolist()


@pytest.mark.parametrize("has_vocabulary", [True, False])
def test_the_folders_eos_token_is_written_and_ends_a_reply(tiny_model, adapter, has_vocabulary):
    add_tokenizer(adapter)
    if not has_vocabulary:
        (adapter / "tokenizer.json").unlink()
    loaded = load_tokenizer(load_config_with(tiny_model, adapter=adapter).checkpoint, day=None)
    assert loaded.chat.apply([{"role": "user", "content": "a"}], {}) == "user signed a<|endoftext|>Answer"
    assert loaded.ends == {0, 2}  # These are the adapter's EOS token and the base model's.


def test_the_folders_template_is_in_the_model_identity(tiny_model, adapter):
    before = identity_of(tiny_model, adapter=adapter)
    (adapter / "chat_template.jinja").write_text(TEMPLATE)
    assert identity_of(tiny_model, adapter=adapter)["chat_template"] != before["chat_template"]


def test_the_chat_template_flag_overrides_the_folders_template(tiny_model, adapter, tmp_path):
    template_file = tmp_path / "flagged.jinja"
    template_file.write_text("{{ messages[0].content }} flagged")
    before = identity_of(tiny_model, adapter=adapter, chat_template=template_file)

    (adapter / "chat_template.jinja").write_text(TEMPLATE)
    load_config = load_config_with(tiny_model, adapter=adapter, chat_template=template_file)
    assert initial_model_identity(load_config, "fp32") == before
    chat = load_tokenizer(load_config.checkpoint, day=None).chat
    assert chat.apply([{"content": "a"}], {}) == "a flagged"


@pytest.mark.slow
def test_render_shows_the_prompt_of_the_folders_template(quick_job, tiny_model, adapter):
    add_tokenizer(adapter)
    quick_job.write([{"id": 1, "prompt": "the rent"}])
    shown = run_command("render", "--manifest", quick_job.manifest, "--model", tiny_model, "--adapter", adapter)
    assert json.loads(shown.stdout)["prompt"] == "user signed the rent<|endoftext|>Answer"


def test_a_lora_file_without_a_peft_config_is_applied_after_the_document(tiny_model, tmp_path):
    save_file({"model.layers.1.mlp.up_proj.lora_a": torch.ones(64, 2)}, tmp_path / "pairs.safetensors")
    assert load_config_with(tiny_model, adapter=tmp_path / "pairs.safetensors").placement == "question"


def test_an_earlier_output_keeps_its_placement_and_template(quick_job, adapter):
    quick_job.write([REQUEST])
    quick_job.run("--adapter", adapter, "--placement", "question")
    add_tokenizer(adapter)  # Earlier releases did not read it.
    quick_job.run("--adapter", adapter, status=2)
    assert "placement (question then, full now)" in quick_job.log

    # Mark the output as started by an earlier release. Outputs started before format 4 keep the old defaults.
    (quick_job.output / "_batchrun" / "format.json").write_text(json.dumps({"format_version": 4, "upgraded_from": 3}))
    assert quick_job.run("--adapter", adapter)["computed"] == 0

    # Once it has been recomputed with placement "full", later runs use the current defaults.
    assert quick_job.run("--adapter", adapter, "--placement", "full", "--on-mismatch", "recompute")["computed"] == 1
    job = job_from({"manifest": [quick_job.manifest], "model": str(quick_job.model), "adapter": adapter})
    load_config = load_config_for(job, OutputFolder(quick_job.output))
    assert load_config.placement == "full"
    assert load_config.checkpoint.chat_template() == TEMPLATE


def write_task(path, **question_fields):
    question = {"question": "Document", "choices": ["rent", "water"]} | question_fields
    path.write_text(json.dumps({"document": "{{ text }}", "questions": {"q": question}}))


def test_a_linear_probe_keeps_the_placement_and_template_that_it_was_fitted_with(tiny_model, adapter, tmp_path):
    task = tmp_path / "task.json"
    write_task(task)
    job = job_from({"manifest": [], "model": str(tiny_model), "adapter": adapter, "task": task})
    load_config = load_config_for(replace(job, placement="question"), None)
    fitted_on = facts_for_probes(initial_model_identity(load_config, "fp32"))
    # Save a dummy probe that records this model identity. Its weights do not matter.
    weights = np.zeros((2, 64))
    biases = np.zeros(2)
    training_row_hashes = np.zeros(1, np.uint64)
    depth = 1
    probe = ProbeFile(weights, biases, training_row_hashes, depth, fitted_on, job.attachments.prompt_digest("q"))
    (tmp_path / "head.safetensors").write_bytes(probe.encode())
    write_task(task, head="head.safetensors")
    add_tokenizer(adapter)

    assert facts_for_probes(identity_of(tiny_model, adapter=adapter, task=task)) == fitted_on
    with pytest.raises(Refusal, match="question then, full now"):
        identity_of(tiny_model, adapter=adapter, task=task, placement="full")


def test_an_adapter_trained_on_another_model_is_refused_unless_a_model_is_given(tiny_model, adapter):
    checkpoint = find_checkpoint(str(tiny_model), revision=None)

    def placement_with(**settings):
        job = job_from({"manifest": [], "adapter": adapter} | settings)
        _, placement = apply_adapter_defaults(job, None, checkpoint, find_adapter(adapter), ())
        return placement

    edit_json(adapter / "adapter_config.json", base_model_name_or_path="HuggingFaceTB/SmolLM2-1.7B")
    with pytest.raises(Refusal, match=r"SmolLM2-1\.7B, not on the default model; give --model"):
        placement_with()
    assert placement_with(model=DEFAULT_MODEL) == "full"
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=DEFAULT_MODEL)
    assert placement_with() == "full"
