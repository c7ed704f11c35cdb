"""Tests Qwen3.5 on documents of text and images, against transformers running each whole prompt alone.

Qwen3.5 is a "hybrid" model: it has recurrent layers between its attention layers.
"""

import os

import PIL.Image
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from batchrun.runtime.kinds import render
from tests.support.cases import slow_after
from tests.support.command import write_jsonl
from tests.support.engines import Reference, answer_all, ask, assert_matches_transformers, engine_of
from tests.support.manifests import requests_of
from tests.support.models import prose, save_image, tokenizer_of

IMAGE_PAD = "<|image_pad|>"  # The placeholder for an image in a prompt. It is repeated once for each image token.
IMAGE_PAD_ID = 5
PATCHES_PER_TOKEN = 4
QUESTIONS = [
    {"question": "the rent was signed", "choices": ["yes", "no"]},
    {"question": "the rent is in the river", "choices": ["yes", "no", "water"]},
    {"question": "the rent is in the lease", "max_tokens": 6},
    {"question": "by a party", "max_tokens": 6},
]


def text_of_length(num_tokens, seed=0):
    """Return a random text that is `num_tokens` tokens long."""
    tokenizer = tokenizer_of("bytes")
    token_ids = tokenizer.encode(prose(seed, words=num_tokens))  # Each word takes at least one token.
    return tokenizer.decode(token_ids[:num_tokens])


def queries_on(folder, *documents):
    """Return the queries that ask all of QUESTIONS about each document."""
    records = []
    for number, document in enumerate(documents):
        records.append({"id": number, "document": document, "questions": QUESTIONS})
    return [request.query for request in requests_of(write_jsonl(folder / "m.jsonl", records))]


def assert_each_document_computed_once(engine, queries, answers):
    """Assert that of each document's four questions, one computed the shared prefix and three reused it."""
    for first in range(0, len(queries), len(QUESTIONS)):
        document_slice = slice(first, first + len(QUESTIONS))
        prompts = [render(engine.renderer, query)[0].token_ids for query in queries[document_slice]]
        shared_length = len(os.path.commonprefix(prompts))
        reused_prefix = [answer.reused_tokens >= shared_length for answer in answers[document_slice]]
        assert sorted(reused_prefix) == [False, True, True, True]


class VisionReference(Reference):
    """A transformers model that builds its own inputs from each prompt's text and image files.

    Each call of `logits` or `greedy` consumes the next of `queries`, so call them once per query, in order.
    """

    def __init__(self, folder, renderer, queries):
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        self._processor = Qwen2VLImageProcessorPil.from_pretrained(folder)
        self._pending = [(render(renderer, query)[0].text, query.images) for query in queries]

    def _next_inputs(self, token_ids):
        """Build the model's inputs for the next query, and check that their token ids equal batchrun's `token_ids`."""
        text, images = self._pending.pop(0)
        inputs = dict(self._processor([PIL.Image.open(image.path) for image in images], return_tensors="pt"))
        token_counts = (inputs["image_grid_thw"].prod(1) // PATCHES_PER_TOKEN).tolist()
        expanded_text, *texts_after_images = text.split(IMAGE_PAD)
        for count, text_after in zip(token_counts, texts_after_images, strict=True):
            expanded_text += IMAGE_PAD * count + text_after
        ids = torch.tensor([self._tokenizer.encode(expanded_text)])
        assert ids[0].tolist() == token_ids
        return inputs | {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "mm_token_type_ids": (ids == IMAGE_PAD_ID).long(),
        }

    @torch.inference_mode()
    def logits(self, token_ids):
        return self.model(**self._next_inputs(token_ids), use_cache=False, logits_to_keep=1).logits[0, -1]

    def greedy(self, prompt):
        inputs = self._next_inputs(prompt.token_ids)
        written = self.model.generate(**inputs, max_new_tokens=prompt.max_tokens, do_sample=False)
        return written[0, len(prompt.token_ids) :].tolist()


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize("tokens", slow_after(2, [100, 527, 1500]))
def test_text_documents_match_transformers_and_are_computed_once(hybrid_model, tmp_path, tokens, kernels):
    queries = queries_on(tmp_path, text_of_length(tokens), text_of_length(tokens, seed=1))
    engine = engine_of(hybrid_model, kernels=kernels, step_tokens=300)
    answers = assert_matches_transformers(engine, Reference(hybrid_model), queries)
    assert_each_document_computed_once(engine, queries, answers)


@pytest.mark.parametrize("tokens", slow_after(1, [100, 527, 1500]))
def test_image_documents_match_transformers_and_are_computed_once(vision_model, tmp_path, tokens):
    for seed, size in enumerate([(48, 32), (48, 32), (30, 170)]):
        save_image(tmp_path / f"{seed}.png", seed, *size)
    text = {"text": text_of_length(tokens)}
    pages = [{"image": f"{seed}.png"} for seed in range(3)]
    # The first two documents have the same token ids but different images, so they must not share a cached prefix.
    # In the third, a prefill step ends in the middle of an image.
    documents = [[pages[0], text], [pages[1], text], [text, pages[2], pages[0], {"text": "a"}, pages[1]]]
    queries = queries_on(tmp_path, *documents)
    engine = engine_of(vision_model, step_tokens=37)
    encoder_calls = []
    engine.network.tower.module.register_forward_hook(lambda *_: encoder_calls.append(1))
    answers = assert_matches_transformers(engine, VisionReference(vision_model, engine.renderer, queries), queries)
    assert len(encoder_calls) == 3  # The vision encoder ran once for each distinct image.
    assert answers[0].probabilities != answers[len(QUESTIONS)].probabilities
    assert_each_document_computed_once(engine, queries, answers)


def test_text_and_images_are_separated_by_one_line_break(vision_model, tmp_path):
    save_image(tmp_path / "0.png", 0)
    page = {"image": "0.png"}
    marker = "<|vision_start|><|image_pad|><|vision_end|>"
    query = queries_on(tmp_path, [{"text": "a"}, {"text": "b<|image_pad|>"}, page, page, {"text": "c"}, page])[0]
    prompt = render(engine_of(vision_model).renderer, query)[0]
    assert f"Document:\nab<|image_pad|>\n{marker}{marker}\nc\n{marker}\n\nQuestion:" in prompt.text
    assert prompt.token_ids.count(IMAGE_PAD_ID) == 3 * 24  # Each image takes 24 tokens.


def test_bad_images_fail_only_their_own_rows(vision_model, tmp_path):
    png_bytes = save_image(tmp_path / "good.png", 0).read_bytes()
    (tmp_path / "cut.png").write_bytes(png_bytes[: len(png_bytes) // 2])
    (tmp_path / "text.png").write_text("no image")
    PIL.Image.new("1", (11_000, 11_000)).save(tmp_path / "huge.png")
    PIL.Image.new("1", (1, 900)).save(tmp_path / "thin.png")
    documents = [[{"image": f"{name}.png"}] for name in ("good", "cut", "text", "huge", "thin")]
    first_questions = queries_on(tmp_path, *documents)[:: len(QUESTIONS)]

    good, cut, text, huge, thin, placeholder_without_image = answer_all(
        engine_of(vision_model), [*first_questions, ask(IMAGE_PAD)]
    )

    assert good.choice
    assert [error.code for error in (cut, text, huge, thin)] == ["unreadable_image"] * 4
    assert "11000 by 11000" in huge.problem
    assert placeholder_without_image.code == "bad_field"


def test_an_image_is_an_error_for_a_model_without_vision(tiny_model, tmp_path):
    save_image(tmp_path / "good.png", 0)
    query = queries_on(tmp_path, [{"image": "good.png"}])[0]
    (error,) = answer_all(engine_of(tiny_model), [query])
    assert error.code == "unsupported"


def test_recurrent_states_and_residuals_count_towards_the_cache_size(hybrid_model):
    cache = engine_of(hybrid_model, cache_bytes=1_000_000).cache
    layer_bytes = sum(tensor.nbytes for layer in cache.layers for tensor in layer)
    # The residuals are the hidden states stored at the model's early exit, for the later layers to resume from.
    residual_bytes = sum(tensor.nbytes for tensor in cache.residuals.values())
    assert 990_000 < layer_bytes + residual_bytes <= 1_000_000
