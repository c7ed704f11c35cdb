"""Vision models on the general path, and images in messages, against each model's own processor and forward pass."""

import base64

import PIL.Image
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import batchrun
from tests.runtime.test_hybrid import StockVision, assert_each_document_computed_once, queries_on
from tests.support.engines import assert_matches_stock, engine_of
from tests.support.models import prose, save_image, save_tiling_model, save_vision_model


@pytest.fixture(scope="module")
def tiling_model(tmp_path_factory):
    return save_tiling_model(tmp_path_factory.mktemp("tiling"))


@torch.inference_mode()
def stock_reply(model, messages, max_tokens):
    """The number of prompt tokens, the greedy tokens, and the first one's log-probabilities."""
    processor = AutoProcessor.from_pretrained(model)
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    found = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32).generate(
        **inputs, max_new_tokens=max_tokens, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    length = inputs["input_ids"].shape[1]
    return length, found.sequences[0, length:].tolist(), found.logits[0][0].log_softmax(0)


def test_images_in_messages_as_files_and_as_data_urls(tiling_model, job, tmp_path):
    first, second = save_image(tmp_path / "a b.png", 0), save_image(tmp_path / "b.png", 1, 20, 70)

    def chat(image, text):
        return [
            {"role": "user", "content": [image(first), {"type": "text", "text": "the rent"}]},
            {"role": "assistant", "content": [{"type": "text", "text": "a river"}]},
            {"role": "user", "content": [{"type": "text", "text": text}, image(second)]},
        ]

    urls = {
        "name": lambda path: path.name,
        "uri": lambda path: path.as_uri(),
        "data": lambda path: f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}",
        "web": lambda path: "https://example.com/a.png",
        "cut": lambda path: "data:image/png;base64,AAAAA",
    }
    job.model = tiling_model
    job.write(
        {"id": name, "messages": chat(lambda x, url=url: {"type": "image_url", "image_url": {"url": url(x)}}, "the")}
        for name, url in urls.items()
    )
    flags = "--precision", "fp32", "--max-tokens", 6, "--logprobs", 1, "--allow-errors", "--step-tokens", 29
    job.run(*flags)
    rows = [job.rows()[name, None] for name in urls]
    length, tokens, logprobs = stock_reply(
        tiling_model, chat(lambda x: {"type": "image", "image": PIL.Image.open(x)}, "the"), 6
    )
    for row in rows[:3]:
        assert (row["prompt_tokens"], row["token_ids"]) == (length, tokens)
        assert row["logprobs"][0] == pytest.approx(logprobs.max().item(), abs=1e-3)
    assert len({row["request_hash"] for row in rows[:3]}) == 1
    assert [row["error_code"] for row in rows[3:]] == ["unreadable_image"] * 2 and "download it" in rows[3]["error"]
    body = {"messages": chat(lambda x: {"type": "image_url", "image_url": {"url": urls["data"](x)}}, "the")}
    line = {"custom_id": "a", "url": "/v1/chat/completions", "body": body | {"max_tokens": 6, "temperature": 0}}
    assert batchrun.Engine(tiling_model, precision="fp32").run([line])[0]["token_ids"] == tokens
    save_image(second, 2, 20, 70)
    summary = job.run(*flags)
    assert (summary["computed"], summary["copied"]) == (1, 1)  # The two rows that name the file are equal.


def test_a_page_is_encoded_and_prefilled_once_for_all_its_questions_even_between_calls(tiling_model, tmp_path):
    engine, calls = batchrun.Engine(tiling_model, precision="fp32"), []
    network = engine._session.engine.network
    network.model.module.model.vision_model.register_forward_hook(lambda *_: calls.append(1))
    page = {"document": [{"image": str(save_image(tmp_path / "a.png", 0))}], "max_tokens": 4}
    rows = engine.run([page | {"questions": ["the rent", "a river"]}]) + engine.run([page | {"question": "by a party"}])
    assert len(calls) == 1 and network.name.startswith("stock+")
    for row, question in zip(rows, ["the rent", "a river", "by a party"], strict=True):
        parts = [
            {"type": "text", "text": "Document:\n"},
            {"type": "image", "image": PIL.Image.open(tmp_path / "a.png")},
        ]
        parts.append({"type": "text", "text": f"\n\nQuestion: {question}"})
        length, tokens, _ = stock_reply(tiling_model, [{"role": "user", "content": parts}], 4)
        assert (row["prompt_tokens"], row["token_ids"]) == (length, tokens)
        assert (row["reused_tokens"] > length - 25 > 25) == (row is not rows[0])


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_5_moe"])
def test_a_model_whose_positions_follow_a_pictures_grid(family, tmp_path):
    model, _ = save_vision_model(tmp_path / "model", family), save_image(tmp_path / "0.png", 0)
    queries, engine = (
        queries_on(tmp_path, [{"image": "0.png"}, {"text": prose(0, 20)}]),
        engine_of(model, step_tokens=17),
    )
    answers = assert_matches_stock(engine, StockVision(model, engine.renderer, queries), queries)
    assert_each_document_computed_once(engine, queries, answers)


def test_a_model_that_fails_the_start_up_check_still_takes_text(tiling_model, tmp_path, monkeypatch):
    monkeypatch.setattr("batchrun.runtime.models.stock.pictures.write_features", lambda *_: None)
    with pytest.warns(UserWarning, match="only text can be used"):
        engine = batchrun.Engine(tiling_model, precision="fp32")
    page = {"document": [{"image": str(save_image(tmp_path / "a.png", 0))}], "question": "the"}
    assert [row["error_code"] for row in engine.run([page, {"prompt": "a"}], max_tokens=2)] == ["unsupported", None]
