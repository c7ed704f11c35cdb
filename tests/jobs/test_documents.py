"""Tests the flags and manifest fields for documents, by running the real command.

A "typed" request gives a `state`, `instructions` and `criteria` in place of a document, a question and choices. Its
`primitive` is the kind of question: "choice" picks an option, and "noul" is the name for a yes-or-no question.
"Taps" are hidden states that a job saves alongside its answers.

Rows are keyed by (id, question id). Exit status 2 means that the run was refused, and 3 that it has error rows.
"""

import json
from types import SimpleNamespace

import PIL.Image
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.manifests.samples import save_pdf
from tests.support.command import JobFolder, run_command
from tests.support.engines import Reference
from tests.support.manifests import requests_of
from tests.support.models import prose, save_image, save_model

YES_AND_NO = [
    {"id": "yes", "description": "The stated proposition is true."},
    {"id": "no", "description": "The stated proposition is false."},
]
TYPED = {"group_id": "g", "state": prose(0, 40), "instructions": "Pick.", "primitive": "choice"}
CRITERIA = [{"id": "wait", "description": "Wait"}, {"id": "go", "description": "Go in"}]
QUESTION = {"question": "signed", "choices": ["yes", "no"]}


def library_log_lines(log):
    """Return the lines that were printed by a library rather than by batchrun."""
    return [line for line in log.splitlines() if not line.startswith("batchrun: ")]


@pytest.fixture(scope="module")
def pictures(tmp_path_factory, vision_model):
    """Run a job with an image and a PDF, then run it again with a different image and `--pdf images`."""
    folder = tmp_path_factory.mktemp("pictures")
    save_image(folder / "page.png", 0)
    save_pdf(folder / "lease.pdf", "the lease", "was signed")
    job = JobFolder(folder, vision_model)
    job.write(
        [
            {"id": "image", "document": [{"text": "a"}, {"image": "page.png"}], **QUESTION},
            {"id": "pdf", "document_path": "lease.pdf", **QUESTION},
            {"id": "text", "document": "the lease\n\nwas signed", **QUESTION},
            {"id": "missing", "document": [{"image": "absent.png"}], **QUESTION},
        ]
    )
    job.run("--precision", "fp32", status=3)
    first = SimpleNamespace(rows=job.rows(), log=job.log)

    save_image(folder / "page.png", 1)
    summary = job.run("--pdf", "images", status=3)
    second = SimpleNamespace(rows=job.rows(), summary=summary)
    return SimpleNamespace(job=job, first=first, second=second)


def test_a_missing_image_is_an_error_row(pictures):
    assert pictures.first.rows["missing", None]["error_code"] == "unreadable_image"


def test_a_pdf_is_the_same_request_as_its_text(pictures):
    rows = pictures.first.rows
    assert rows["pdf", None]["request_hash"] == rows["text", None]["request_hash"]


def test_a_job_with_images_prints_only_its_own_messages(pictures):
    assert library_log_lines(pictures.first.log) == []


def test_a_changed_image_and_a_pdf_read_as_images_are_answered_again(pictures):
    assert pictures.second.summary["computed"] == 2
    assert pictures.second.rows["image", None]["probabilities"] != pictures.first.rows["image", None]["probabilities"]


def test_render_shows_an_image_for_each_page_of_a_pdf(pictures):
    lines = run_command("render", *pictures.job.arguments("--pdf", "images"), status=3).stdout.splitlines()
    rendered = json.loads(lines[1])
    assert rendered["prompt"].count("<|image_pad|>") == 2
    assert len(rendered["prompt_token_ids"]) == pictures.second.rows["pdf", None]["prompt_tokens"]


def test_a_pdf_without_text_is_never_taken_for_an_empty_document(job, tmp_path):
    PIL.Image.new("RGB", (20, 20)).save(tmp_path / "scan.pdf")
    (tmp_path / "broken.pdf").write_text("%PDF-1.4 and no more")
    save_pdf(tmp_path / "mixed.pdf", "text", "")
    job.write([{"id": name, "document_path": f"{name}.pdf", **QUESTION} for name in ("scan", "broken", "mixed")])
    warnings = []
    scan, broken, mixed = requests_of(job.manifest, warn=warnings.append)
    assert "--pdf images" in scan.query.problem
    assert "damaged" in broken.query.problem
    assert mixed.query.document == "text"  # Its second page is blank.
    assert not warnings


@pytest.fixture(scope="module")
def typed(tmp_path_factory, hybrid_model):
    """Run two typed requests and a plain prompt with `--effort low`, which exits after two of the four layers."""
    job = JobFolder(tmp_path_factory.mktemp("typed"), hybrid_model)
    job.write(
        [
            TYPED | {"id": "choice", "criteria": CRITERIA},
            TYPED | {"id": "noul", "primitive": "noul", "criteria": YES_AND_NO, "effort": "high"},
            {"id": "plain", "prompt": "a", "max_tokens": 2, "state": "CA", "criteria": 1},
        ]
    )
    job.run("--effort", "low")
    return SimpleNamespace(job=job, rows=job.rows())


def test_a_typed_choice_gives_every_response_field(typed):
    row = typed.rows["choice", None]
    assert row["type"] == "choice"
    assert row["choices"] == ["wait", "go"]
    assert row["effort"] == "low"
    assert row["executed_layers"] == 2
    assert row["projection"] == "candidate_rows"  # Only the options' logits were computed, not the whole vocabulary's.
    assert row["calibrated"] is False
    assert row["metadata"] == '{"group_id":"g"}'
    assert row["yes_probability"] is None
    wait_logit, go_logit = row["logits"]
    assert row["choice"] == ("go" if go_logit > wait_logit else "wait")


def test_a_typed_proposition_gives_every_response_field(typed):
    row = typed.rows["noul", None]
    assert row["type"] == "noul"
    assert row["choices"] == ["yes", "no"]
    assert row["effort"] == "high"
    assert row["executed_layers"] == 4
    assert row["projection"] == "full_head"
    assert row["yes_probability"] == row["probabilities"][0]
    assert row["choice"] is None


def test_state_and_criteria_are_only_metadata_in_a_record_with_a_prompt(typed):
    assert json.loads(typed.rows["plain", None]["metadata"]) == {"state": "CA", "criteria": 1}


def test_changing_the_effort_recomputes_two_requests(typed):
    summary = typed.job.run("--effort", "auto", "--escalate-below", "1")
    assert summary["computed"] == 2


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"state": " "}, "state"),
        ({"instructions": None}, "instructions"),
        ({"primitive": "rank"}, "primitive"),
        ({"criteria": CRITERIA[:1]}, "criteria"),  # There must be at least two.
        ({"criteria": CRITERIA[:1] * 2}, "criteria"),  # Their ids must be distinct.
        ({"criteria": [{"id": str(number), "description": "d"} for number in range(17)]}, "criteria"),
        ({"primitive": "score_level", "criteria": YES_AND_NO[::-1]}, "criteria"),
        ({"system": "s"}, "system"),
        ({"effort": "medium"}, "effort"),
    ],
)
def test_a_bad_typed_request_names_its_field(job, changes, field):
    job.write([TYPED | {"id": 1, "criteria": CRITERIA} | changes])
    (request,) = requests_of(job.manifest)
    assert request.query.field == field


@pytest.fixture(scope="module")
def adapted(tmp_path_factory, tiny_model):
    """Run a job in int8 with a LoRA adapter and a prompt format. Return it with the flags that select each of them."""
    folder = tmp_path_factory.mktemp("adapted")
    layer = "model.layers.0.mlp.up_proj"
    weights = {f"{layer}.lora_a": torch.ones(64, 1), f"{layer}.lora_b": torch.ones(1, 112)}
    save_file(weights, folder / "adapter.safetensors")
    (folder / "format.toml").write_text(
        'system = "Be {brief}."\ndocument = "<d>{document}</d>\\n"\nquestion = "Q: {question}"\nchoose = ""'
    )
    adapter = ["--adapter", folder / "adapter.safetensors"]
    prompt_format = ["--prompt-format", folder / "format.toml"]

    job = JobFolder(folder, tiny_model)
    job.write([{"id": 1, "document": "a {question}", **QUESTION}])
    summary = job.run(*adapter, *prompt_format, "--precision", "int8")
    return SimpleNamespace(job=job, summary=summary, log=job.log, adapter=adapter, prompt_format=prompt_format)


def test_an_adapter_runs_in_int8_and_prints_only_our_own_messages(adapted):
    assert adapted.summary["computed"] == 1
    assert library_log_lines(adapted.log) == []


def test_a_rerun_need_not_repeat_the_precision(adapted):
    summary = adapted.job.run(*adapted.adapter, *adapted.prompt_format)
    assert summary["computed"] == 0
    assert adapted.job.status()["complete"]


def test_a_prompt_format_fills_its_placeholders_and_leaves_other_braces_alone(adapted):
    printed = run_command("render", *adapted.job.arguments(*adapted.prompt_format)).stdout
    prompt = json.loads(printed)["prompt"]
    assert "system\nBe {brief}.<|im_end|>" in prompt
    assert "user\n<d>a {question}</d>\nQ: signed\nA. yes\nB. no<|im_end|>" in prompt


@pytest.mark.parametrize("changed", ["placement", "adapter", "prompt_format", "precision"])
def test_a_change_of_the_models_identity_is_refused(adapted, changed):
    # Each list repeats the original run's settings, except for the one named by its key.
    flags_by_change = {
        "placement": [*adapted.adapter, *adapted.prompt_format, "--precision", "int8", "--placement", "full"],
        "adapter": [*adapted.prompt_format, "--precision", "int8"],
        "prompt_format": adapted.adapter,
        "precision": [*adapted.adapter, *adapted.prompt_format, "--precision", "bf16"],
    }
    adapted.job.run(*flags_by_change[changed], status=2)
    assert f"differ from this run in: {changed}" in adapted.job.log


@pytest.mark.parametrize(
    "content", ['{"document": "no slot"}', '{"sytem": "x"}', '{"question": "{question}{document}"}', "{"]
)
def test_a_bad_prompt_format_is_refused(job, tmp_path, content):
    (tmp_path / "format.json").write_text(content)
    job.write([{"id": 1, "prompt": "a"}])
    job.run("--prompt-format", tmp_path / "format.json", status=2)
    assert "prompt format" in job.log


@pytest.fixture(scope="module", params=["final", "none"])
def tapped(request, tmp_path_factory, hybrid_model):
    """Ask two questions about one document, saving hidden states and the two most relevant sentences ("evidence")."""
    job = JobFolder(tmp_path_factory.mktemp("tapped"), hybrid_model)
    document = "The river is water. The lease was signed. The planet is light."
    job.write([{"id": "d", "document": document, "questions": [QUESTION, {"question": "planet", "max_tokens": 2}]}])
    job.run("--precision", "fp32", "--tap-layers", "0,2", "--tap-norm", request.param, "--evidence", "2")
    rows = job.rows()
    return SimpleNamespace(job=job, norm=request.param, first=rows["d", "1"], second=rows["d", "2"])


def test_evidence_gives_sentences_with_their_character_offsets(tapped):
    best, _ = tapped.first["evidence"]
    assert best.keys() == {"start", "end", "text", "score"}
    assert best["text"] == "The lease was signed."
    assert best["start"] == 20
    assert best["end"] == 41


def test_questions_share_the_file_of_their_documents_taps(tapped):
    assert tapped.first["taps"][0] == tapped.second["taps"][0]
    assert len(list(tapped.job.output.rglob("*.safetensors"))) == 3  # The document and each question have one file.
    tapped.job.assert_complete(2)


def test_taps_are_the_hidden_states_of_transformers(tapped):
    files = [load_file(tapped.job.output / name) for name in tapped.second["taps"]]
    saved = {}
    for name in files[0]:
        saved[name] = torch.cat([file[name] for file in files])
    token_ids = saved.pop("token_ids")
    assert len(token_ids) == tapped.second["prompt_tokens"]

    model = Reference(tapped.job.model).model.model
    with torch.inference_mode():
        output = model(token_ids[None], output_hidden_states=True)
        expected = {"final": output.last_hidden_state[0]}
        for layer in (0, 2):
            states = output.hidden_states[layer + 1][0]  # The embeddings come first.
            expected[str(layer)] = model.norm(states) if tapped.norm == "final" else states
    torch.testing.assert_close(saved, expected, atol=1e-3, rtol=1e-3)


def test_the_general_path_says_that_it_is_slower_and_still_shares_the_document(job, tmp_path):
    # batchrun has no GPT-2 implementation of its own, so it falls back on transformers. That is the "general path".
    job.model = save_model(tmp_path / "gpt2", "gpt2")
    job.write([{"id": 1, "document": prose(0, 30), "questions": [QUESTION, QUESTION | {"question": "by"}]}])
    summary = job.run()
    assert "general path" in job.log
    assert summary["computed_tokens"] < 0.8 * summary["prompt_tokens"]
    assert library_log_lines(job.log) == []
