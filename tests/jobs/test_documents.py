"""The document engine's flags and fields, through the real command."""

import json

import PIL.Image
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.command import run_command
from tests.support.engines import Stock
from tests.support.manifests import requests_of
from tests.support.models import prose, save_image, save_model

YES_AND_NO = [
    {"id": "yes", "description": "The stated proposition is true."},
    {"id": "no", "description": "The stated proposition is false."},
]
TYPED = {"group_id": "g", "state": prose(0, 40), "instructions": "Pick.", "primitive": "choice"}
CRITERIA = [{"id": "wait", "description": "Wait"}, {"id": "go", "description": "Go in"}]
ASKED = {"question": "signed", "choices": ["yes", "no"]}


def save_pdf(path, *pages):
    """One line of text on each page."""
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]>>"]
    font = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    for index, text in enumerate(pages):
        drawing = f"BT /F 9 Tf 5 20 Td ({text}) Tj ET"
        objects.append(f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 120 40]{font}/Contents {4 + 2 * index} 0 R>>")
        objects.append(f"<</Length {len(drawing)}>>stream\n{drawing}\nendstream")
    body = "".join(f"{number} 0 obj\n{each}\nendobj\n" for number, each in enumerate(objects, 1))
    path.write_text(f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>\n%%EOF\n")


def test_images_and_pdfs(job, vision_model, tmp_path):
    job.model = vision_model
    save_image(tmp_path / "page.png", 0)
    save_pdf(tmp_path / "lease.pdf", "the lease", "was signed")
    job.write(
        [
            {"id": "image", "document": [{"text": "a"}, {"image": "page.png"}], **ASKED},
            {"id": "pdf", "document_path": "lease.pdf", **ASKED},
            {"id": "text", "document": "the lease\n\nwas signed", **ASKED},
            {"id": "missing", "document": [{"image": "absent.png"}], **ASKED},
        ]
    )
    job.run("--precision", "fp32", status=3)
    before = job.rows()
    assert before["missing", None]["error_code"] == "unreadable_image"
    assert before["pdf", None]["request_hash"] == before["text", None]["request_hash"]
    assert all(line.startswith("batchrun: ") for line in job.log.splitlines())

    save_image(tmp_path / "page.png", 1)
    assert job.run("--pdf", "images", status=3)["computed"] == 2
    assert job.rows()["image", None]["probabilities"] != before["image", None]["probabilities"]
    rendered = run_command("render", *job.arguments("--pdf", "images"), status=3).stdout.splitlines()
    assert json.loads(rendered[1])["prompt"].count("<|image_pad|>") == 2
    assert len(json.loads(rendered[1])["prompt_token_ids"]) == job.rows()["pdf", None]["prompt_tokens"]


def test_a_pdf_without_text_is_never_taken_for_an_empty_document(job, tmp_path):
    PIL.Image.new("RGB", (20, 20)).save(tmp_path / "scan.pdf")
    (tmp_path / "broken.pdf").write_text("%PDF-1.4 and no more")
    save_pdf(tmp_path / "mixed.pdf", "text", "")
    job.write([{"id": name, "document_path": f"{name}.pdf", **ASKED} for name in ("scan", "broken", "mixed")])
    warnings = []
    scan, broken, mixed = (each.query for each in requests_of(job.manifest, warn=warnings.append))
    assert "--pdf images" in scan.problem and "damaged" in broken.problem
    assert mixed.document == "text" and not warnings  # Its second page is blank.


def test_typed_requests_give_every_response_field(job, hybrid_model):
    job.model = hybrid_model
    job.write(
        [
            TYPED | {"id": "choice", "criteria": CRITERIA},
            TYPED | {"id": "noul", "primitive": "noul", "criteria": YES_AND_NO, "effort": "high"},
            {"id": "plain", "prompt": "a", "max_tokens": 2, "state": "CA", "criteria": 1},
        ]
    )
    job.run("--effort", "low")
    choice, noul, plain = (job.rows()[name, None] for name in ("choice", "noul", "plain"))
    columns = ("type", "choices", "effort", "executed_layers", "projection", "calibrated", "metadata")
    assert [choice[name] for name in columns] == [
        "choice",
        ["wait", "go"],
        "low",
        2,
        "candidate_rows",
        False,
        '{"group_id":"g"}',
    ]
    assert [noul[name] for name in columns[:5]] == ["noul", ["yes", "no"], "high", 4, "full_head"]
    assert (
        choice["choice"] == ["wait", "go"][choice["logits"][1] > choice["logits"][0]]
        and choice["yes_probability"] is None
    )
    assert noul["yes_probability"] == noul["probabilities"][0] and noul["choice"] is None
    assert json.loads(plain["metadata"]) == {"state": "CA", "criteria": 1}
    assert job.run("--effort", "auto", "--escalate-below", "1")["computed"] == 2


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"state": " "}, "state"),
        ({"instructions": None}, "instructions"),
        ({"primitive": "rank"}, "primitive"),
        ({"criteria": CRITERIA[:1]}, "criteria"),
        ({"criteria": CRITERIA[:1] * 2}, "criteria"),
        ({"criteria": [{"id": str(n), "description": "d"} for n in range(17)]}, "criteria"),
        ({"primitive": "score_level", "criteria": YES_AND_NO[::-1]}, "criteria"),
        ({"system": "s"}, "system"),
        ({"effort": "medium"}, "effort"),
    ],
)
def test_a_bad_typed_request(job, changes, field):
    job.write([TYPED | {"id": 1, "criteria": CRITERIA} | changes])
    assert requests_of(job.manifest)[0].query.field == field


def test_adapter_placement_format_and_int8_are_part_of_the_meaning(job, tmp_path):
    adapter, prompt_format, up = (
        tmp_path / "adapter.safetensors",
        tmp_path / "format.toml",
        "model.layers.0.mlp.up_proj",
    )
    save_file({f"{up}.lora_a": torch.ones(64, 1), f"{up}.lora_b": torch.ones(1, 112)}, adapter)
    prompt_format.write_text(
        'system = "Be {brief}."\ndocument = "<d>{document}</d>\\n"\nquestion = "Q: {question}"\nchoose = ""'
    )
    job.write([{"id": 1, "document": "a {question}", **ASKED}])
    flags = ["--adapter", adapter, "--prompt-format", prompt_format, "--precision", "int8"]
    assert job.run(*flags)["computed"] == 1 and all(line.startswith("batchrun: ") for line in job.log.splitlines())
    assert job.run(*flags[:4])["computed"] == 0 and job.status()["complete"]
    prompt = json.loads(run_command("render", *job.arguments(*flags[2:4])).stdout)["prompt"]
    assert (
        "system\nBe {brief}.<|im_end|>" in prompt
        and "user\n<d>a {question}</d>\nQ: signed\nA. yes\nB. no<|im_end|>" in prompt
    )
    for other, said in [
        ([*flags, "--placement", "full"], "placement"),
        (flags[2:], "adapter"),
        (flags[:2], "prompt_format"),
        ([*flags[:4], "--precision", "bf16"], "precision"),
    ]:
        job.run(*other, status=2)
        assert f"differ from this run in: {said}" in job.log


@pytest.mark.parametrize(
    "content", ['{"document": "no slot"}', '{"sytem": "x"}', '{"question": "{question}{document}"}', "{"]
)
def test_a_bad_prompt_format_is_refused(job, tmp_path, content):
    (tmp_path / "format.json").write_text(content)
    job.write([{"id": 1, "prompt": "a"}])
    job.run("--prompt-format", tmp_path / "format.json", status=2)
    assert "prompt format" in job.log


@pytest.mark.parametrize("norm", ["final", "none"])
def test_taps_and_evidence(job, hybrid_model, norm):
    job.model, document = hybrid_model, "The river is water. The lease was signed. The planet is light."
    job.write([{"id": "d", "document": document, "questions": [ASKED, {"question": "planet", "max_tokens": 2}]}])
    job.run("--precision", "fp32", "--tap-layers", "0,2", "--tap-norm", norm, "--evidence", "2")
    first, second = job.rows()["d", "1"], job.rows()["d", "2"]
    assert len(first["evidence"]) == 2 and first["evidence"][0] | {"score": 0} == {
        "start": 20,
        "end": 41,
        "text": "The lease was signed.",
        "score": 0,
    }
    assert first["taps"][0] == second["taps"][0] and len(list(job.output.rglob("*.safetensors"))) == 3
    job.assert_complete(2)

    files, model = [load_file(job.output / name) for name in second["taps"]], Stock(job.model).model.model
    saved = {name: torch.cat([each[name] for each in files]) for name in files[0]}
    assert len(saved["token_ids"]) == second["prompt_tokens"]
    with torch.inference_mode():
        stock = model(saved.pop("token_ids")[None], output_hidden_states=True)
        expected = {
            str(i): (model.norm if norm == "final" else torch.clone)(stock.hidden_states[i + 1][0]) for i in (0, 2)
        }
    torch.testing.assert_close(saved, expected | {"final": stock.last_hidden_state[0]}, atol=1e-3, rtol=1e-3)


def test_the_general_path_says_that_it_is_slower(job, tmp_path):
    job.model = save_model(tmp_path / "gpt2", "gpt2")
    job.write([{"id": 1, "document": prose(0, 30), "questions": [ASKED, ASKED | {"question": "by"}]}])
    summary = job.run()
    assert "general path" in job.log and summary["computed_tokens"] < 0.8 * summary["prompt_tokens"]
    assert all(line.startswith("batchrun: ") for line in job.log.splitlines())
