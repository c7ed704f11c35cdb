"""Tests vision models on the general path, and images in chat messages, against transformers' processor and model.

The "general path" runs a model with transformers' modules, for families that batchrun does not implement itself.
"""

import base64
from pathlib import Path
from typing import NamedTuple

import PIL.Image
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import batchrun
from tests.runtime.test_hybrid import VisionReference, assert_each_document_computed_once, queries_on
from tests.support.command import JobFolder
from tests.support.engines import assert_matches_transformers, engine_of
from tests.support.models import prose, save_image, save_tiling_model, save_vision_model

MAX_TOKENS = 6
FLAGS = ["--precision", "fp32", "--max-tokens", MAX_TOKENS, "--logprobs", 1, "--allow-errors", "--step-tokens", 29]


@pytest.fixture(scope="module")
def tiling_model(tmp_path_factory):
    """Save a tiny model that splits each image into tiles, as SmolVLM does."""
    return save_tiling_model(tmp_path_factory.mktemp("tiling"))


@torch.inference_mode()
def reference_reply(model, messages, max_tokens):
    """Run transformers, and return the prompt's length, the greedy tokens, and the first step's log-probabilities."""
    processor = AutoProcessor.from_pretrained(model)
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    network = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    output = network.generate(
        **inputs, max_new_tokens=max_tokens, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    length = inputs["input_ids"].shape[1]
    return length, output.sequences[0, length:].tolist(), output.logits[0][0].log_softmax(0)


def chat(folder, image_part):
    """Return a conversation with the two images in `folder`. `image_part` turns a path into a part of a message."""
    return [
        {"role": "user", "content": [image_part(folder / "a b.png"), {"type": "text", "text": "the rent"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "a river"}]},
        {"role": "user", "content": [{"type": "text", "text": "the"}, image_part(folder / "b.png")]},
    ]


def chat_with_urls(folder, url_of):
    return chat(folder, lambda path: {"type": "image_url", "image_url": {"url": url_of(path)}})


def opened_image(path):
    return {"type": "image", "image": PIL.Image.open(path)}


def data_url(path):
    return f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"


class ChatJob(NamedTuple):
    """A finished job that ran one conversation with each kind of image URL, and transformers' reply for comparison."""

    job: JobFolder
    folder: Path
    rows: dict  # The job's result rows, by the kind of URL.
    inline_chat: list  # The conversation with data URLs.
    # The remaining fields are the result of `reference_reply`.
    prompt_length: int
    token_ids: list
    first_logprobs: torch.Tensor


@pytest.fixture(scope="module")
def chat_job(tiling_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    save_image(folder / "a b.png", 0)
    save_image(folder / "b.png", 1, width=20, height=70)
    chats = {
        "name": chat_with_urls(folder, lambda path: path.name),
        "uri": chat_with_urls(folder, lambda path: path.as_uri()),
        "data": chat_with_urls(folder, data_url),
        "web": chat_with_urls(folder, lambda path: "https://example.com/a.png"),
        # This is truncated, invalid base64.
        "cut": chat_with_urls(folder, lambda path: "data:image/png;base64,AAAAA"),
    }
    job = JobFolder(folder, tiling_model)
    job.write({"id": name, "messages": messages} for name, messages in chats.items())
    job.run(*FLAGS)
    rows = {name: job.rows()[name, None] for name in chats}  # Rows are keyed by (id, question id).
    prompt_length, token_ids, first_logprobs = reference_reply(tiling_model, chat(folder, opened_image), MAX_TOKENS)
    return ChatJob(job, folder, rows, chats["data"], prompt_length, token_ids, first_logprobs)


@pytest.mark.parametrize("url_kind", ["name", "uri", "data"])
def test_images_in_messages_match_transformers(chat_job, url_kind):
    row = chat_job.rows[url_kind]
    assert row["prompt_tokens"] == chat_job.prompt_length
    assert row["token_ids"] == chat_job.token_ids
    assert row["logprobs"][0] == pytest.approx(chat_job.first_logprobs.max().item(), abs=1e-3)


def test_the_request_hash_does_not_depend_on_how_an_image_is_named(chat_job):
    assert len({chat_job.rows[url_kind]["request_hash"] for url_kind in ("name", "uri", "data")}) == 1


def test_a_web_address_or_a_damaged_data_url_is_an_error_row(chat_job):
    assert chat_job.rows["cut"]["error_code"] == "unreadable_image"
    assert chat_job.rows["web"]["error_code"] == "unreadable_image"
    assert "download it" in chat_job.rows["web"]["error"]


def test_an_openai_batch_line_can_hold_images(chat_job, tiling_model):
    body = {"messages": chat_job.inline_chat, "max_tokens": MAX_TOKENS, "temperature": 0}
    line = {"custom_id": "a", "url": "/v1/chat/completions", "body": body}
    (row,) = batchrun.Engine(tiling_model, precision="fp32").run([line])
    assert row["token_ids"] == chat_job.token_ids


def test_a_changed_image_file_is_computed_again(chat_job):
    save_image(chat_job.folder / "b.png", 2, width=20, height=70)
    summary = chat_job.job.run(*FLAGS)
    assert summary["computed"] == 1
    assert summary["copied"] == 1  # The "name" and "uri" requests are identical, so one result is copied.


def test_a_page_is_encoded_and_prefilled_once_for_all_its_questions_even_between_calls(tiling_model, tmp_path):
    engine = batchrun.Engine(tiling_model, precision="fp32")
    network = engine._session.engine.network
    encoder_calls = []
    network.model.module.model.vision_model.register_forward_hook(lambda *_: encoder_calls.append(1))
    image = save_image(tmp_path / "a.png", 0)
    page = {"document": [{"image": str(image)}], "max_tokens": 4}

    rows = engine.run([page | {"questions": ["the rent", "a river"]}])
    rows += engine.run([page | {"question": "by a party"}])

    assert len(encoder_calls) == 1
    assert network.name.startswith("stock+")  # This means the general path, with batchrun's own attention kernels.
    for row, question in zip(rows, ["the rent", "a river", "by a party"], strict=True):
        parts = [
            {"type": "text", "text": "Document:\n"},
            opened_image(image),
            {"type": "text", "text": f"\n\nQuestion: {question}"},
        ]
        length, token_ids, _ = reference_reply(tiling_model, [{"role": "user", "content": parts}], 4)
        assert row["prompt_tokens"] == length
        assert row["token_ids"] == token_ids
        max_suffix_length = 25  # The question and the end of the chat template take fewer tokens than this.
        min_page_length = length - max_suffix_length
        reused_the_page = row["reused_tokens"] > min_page_length > max_suffix_length
        is_later_question = row is not rows[0]
        assert reused_the_page == is_later_question


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_5_moe"])
def test_a_model_whose_rope_positions_depend_on_the_image_grid(family, tmp_path):
    model = save_vision_model(tmp_path / "model", family)
    save_image(tmp_path / "0.png", 0)
    queries = queries_on(tmp_path, [{"image": "0.png"}, {"text": prose(0, 20)}])
    engine = engine_of(model, step_tokens=17)
    answers = assert_matches_transformers(engine, VisionReference(model, engine.renderer, queries), queries)
    assert_each_document_computed_once(engine, queries, answers)


def test_a_model_that_fails_the_start_up_check_still_takes_text(tiling_model, tmp_path, monkeypatch):
    # Break the insertion of image features, so that the start-up check of images fails.
    monkeypatch.setattr("batchrun.runtime.models.general.pictures.write_features", lambda *_: None)
    with pytest.warns(UserWarning, match="only text can be used"):
        engine = batchrun.Engine(tiling_model, precision="fp32")
    page = {"document": [{"image": str(save_image(tmp_path / "a.png", 0))}], "question": "the"}
    rows = engine.run([page, {"prompt": "a"}], max_tokens=2)
    assert [row["error_code"] for row in rows] == ["unsupported", None]
