"""Qwen3.5 on documents of text and images, against stock transformers on each whole prompt."""

import os

import PIL.Image
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from batchrun.runtime.kinds import render
from tests.support.cases import quick
from tests.support.command import write_jsonl
from tests.support.engines import Stock, answer_all, ask, assert_matches_stock, engine_of
from tests.support.manifests import requests_of
from tests.support.models import prose, save_image, tokenizer_of

QUESTIONS = [
    {"question": "the rent was signed", "choices": ["yes", "no"]},
    {"question": "the rent is in the river", "choices": ["yes", "no", "water"]},
    {"question": "the rent is in the lease", "max_tokens": 6},
    {"question": "by a party", "max_tokens": 6},
]


def text_of(tokens, seed=0):
    tokenizer = tokenizer_of("bytes")
    return tokenizer.decode(tokenizer.encode(prose(seed, tokens))[:tokens])


def queries_on(folder, *documents):
    records = [{"id": n, "document": each, "questions": QUESTIONS} for n, each in enumerate(documents)]
    return [request.query for request in requests_of(write_jsonl(folder / "m.jsonl", records))]


def assert_each_document_computed_once(engine, queries, answers):
    for first in range(0, len(queries), len(QUESTIONS)):
        own = slice(first, first + len(QUESTIONS))
        shared = len(os.path.commonprefix([render(engine.renderer, query)[0].token_ids for query in queries[own]]))
        assert sorted(answer.reused_tokens >= shared for answer in answers[own]) == [False, True, True, True]


class StockVision(Stock):
    """Builds its own inputs from the prompt's text and the image files."""

    def __init__(self, folder, renderer, queries):
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self._tokenizer, self._processor = (
            AutoTokenizer.from_pretrained(folder),
            Qwen2VLImageProcessorPil.from_pretrained(folder),
        )
        self._pending = [(render(renderer, query)[0].text, query.images) for query in queries]

    def _next_inputs(self, token_ids):
        text, images = self._pending.pop(0)
        inputs = dict(self._processor([PIL.Image.open(each.path) for each in images], return_tensors="pt"))
        first, *rest = text.split("<|image_pad|>")
        counts = (inputs["image_grid_thw"].prod(1) // 4).tolist()
        ids = torch.tensor(
            [
                self._tokenizer.encode(
                    first + "".join("<|image_pad|>" * n + x for n, x in zip(counts, rest, strict=True))
                )
            ]
        )
        assert ids[0].tolist() == token_ids
        return inputs | {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "mm_token_type_ids": (ids == 5).long(),
        }

    @torch.inference_mode()
    def logits(self, token_ids):
        return self.model(**self._next_inputs(token_ids), use_cache=False, logits_to_keep=1).logits[0, -1]

    def greedy(self, prompt):
        inputs = self._next_inputs(prompt.token_ids)
        written = self.model.generate(**inputs, max_new_tokens=prompt.max_tokens, do_sample=False)
        return written[0, len(prompt.token_ids) :].tolist()


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize("tokens", quick(2, [100, 527, 1500]))
def test_text_documents(hybrid_model, tmp_path, tokens, kernels):
    queries = queries_on(tmp_path, text_of(tokens), text_of(tokens, seed=1))
    engine = engine_of(hybrid_model, kernels=kernels, step_tokens=300)
    assert_each_document_computed_once(engine, queries, assert_matches_stock(engine, Stock(hybrid_model), queries))


@pytest.mark.parametrize("tokens", quick(1, [100, 527, 1500]))
def test_image_documents(vision_model, tmp_path, tokens):
    for seed, size in enumerate([(48, 32), (48, 32), (30, 170)]):
        save_image(tmp_path / f"{seed}.png", seed, *size)
    text, pages = {"text": text_of(tokens)}, [{"image": f"{seed}.png"} for seed in range(3)]
    # The first two have the same token ids, and the last is cut inside an image by the steps.
    queries = queries_on(
        tmp_path, [pages[0], text], [pages[1], text], [text, pages[2], pages[0], {"text": "a"}, pages[1]]
    )
    engine, calls = engine_of(vision_model, step_tokens=37), []
    engine.network.tower.module.register_forward_hook(lambda *_: calls.append(1))
    answers = assert_matches_stock(engine, StockVision(vision_model, engine.renderer, queries), queries)
    assert len(calls) == 3 and answers[0].probabilities != answers[4].probabilities
    assert_each_document_computed_once(engine, queries, answers)


def test_text_and_images_are_parted_by_one_line_break(vision_model, tmp_path):
    save_image(tmp_path / "0.png", 0)
    page, marker = {"image": "0.png"}, "<|vision_start|><|image_pad|><|vision_end|>"
    query = queries_on(tmp_path, [{"text": "a"}, {"text": "b<|image_pad|>"}, page, page, {"text": "c"}, page])[0]
    prompt = render(engine_of(vision_model).renderer, query)[0]
    assert f"Document:\nab<|image_pad|>\n{marker}{marker}\nc\n{marker}\n\nQuestion:" in prompt.text
    assert prompt.token_ids.count(5) == 3 * 24


def test_bad_images_fail_only_their_own_rows(vision_model, tiny_model, tmp_path):
    whole = save_image(tmp_path / "good.png", 0).read_bytes()
    (tmp_path / "cut.png").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "text.png").write_text("no image")
    PIL.Image.new("1", (11_000, 11_000)).save(tmp_path / "huge.png")
    PIL.Image.new("1", (1, 900)).save(tmp_path / "thin.png")
    queries = queries_on(tmp_path, *([{"image": f"{name}.png"}] for name in ("good", "cut", "text", "huge", "thin")))[
        ::4
    ]
    good, *bad, smuggled = answer_all(engine_of(vision_model), [*queries, ask("<|image_pad|>")])
    assert good.choice and [each.code for each in bad] == ["unreadable_image"] * 4 and smuggled.code == "bad_field"
    assert "11000 by 11000" in bad[2].problem
    assert answer_all(engine_of(tiny_model), queries[:1])[0].code == "unsupported"


def test_states_count_against_the_cache(hybrid_model):
    engine = engine_of(hybrid_model, cache_bytes=1_000_000)
    cache = engine.cache
    tensors = [*(each for layer in cache.layers for each in layer), *cache.residuals.values()]
    assert 990_000 < sum(each.nbytes for each in tensors) <= 1_000_000
