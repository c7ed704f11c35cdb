"""Our engine, and stock transformers as its reference, both inside the test's process."""

from dataclasses import fields

import pytest
import torch
from transformers import AutoModelForCausalLM

from batchrun.checkpoints.checkpoint import find_checkpoint
from batchrun.checkpoints.gguf_file import find_gguf
from batchrun.core.requests import Query
from batchrun.core.settings.table import EngineOptions, Settings
from batchrun.runtime.kinds import render
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.loading import load_engine
from batchrun.runtime.models.config import read_config
from batchrun.runtime.prompts.renderer import Renderer
from tests.support.models import prose


def load_config_of(folder, precision="fp32", **given):
    options = {field.name: given.pop(field.name) for field in fields(EngineOptions) if field.name in given}
    if options.get("draft"):
        given["draft"] = find_checkpoint(options["draft"], None)
    checkpoint = (
        find_gguf(str(folder), None, None) if str(folder).endswith(".gguf") else find_checkpoint(str(folder), None)
    )
    return LoadConfig(checkpoint, precision, EngineOptions(**options), **given)


def engine_of(folder, precision="fp32", device="cpu", **given):
    devices = list(map(torch.device, device.split(",")))
    return load_engine(load_config_of(folder, precision, **{"cache_bytes": 200_000_000} | given), devices, print)


def renderer_of(folder, **given):
    load_config = load_config_of(folder, **given)
    return Renderer(load_config, read_config(load_config.checkpoint))


def answer_all(engine, queries, order=None):
    """Outcomes in the order of `queries`, whatever the order of submission."""
    for number in order or range(len(queries)):
        engine.submit(number, (str(number), None), queries[number])
    outcomes = {}
    while not engine.is_idle:
        outcomes.update(engine.step())
    return [outcomes[number] for number in range(len(queries))]


def ask(prompt, **settings):
    return Query(Settings(**settings), prompt=prompt)


def mixed_queries(documents=2, questions=4, words=90, **settings):
    """Decisions and generations, with and without a shared document."""
    writing = Settings(max_tokens=8, **settings)
    queries = [Query(writing, prompt=prose(seed, 3 + 9 * seed)) for seed in range(3)]
    for seed in range(documents):
        document = prose(100 + seed, words + 17 * seed)
        queries.append(Query(writing, document=document, question=prose(seed, 5)))
        for index in range(questions):
            choices = [prose(index + option, 2) for option in range(2 + index % 4)]
            queries.append(Query(Settings(), document=document, question=prose(index, 4 + index), choices=choices))
    return queries


class Stock:
    """Runs each whole prompt alone."""

    def __init__(self, folder, dtype=torch.float32):
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        if getattr(self.model.config, "attn_logit_softcapping", None):  # Its other attention leaves the cap out.
            self.model.set_attn_implementation("eager")

    @torch.inference_mode()
    def logits(self, token_ids):
        return self.model(torch.tensor([token_ids]), use_cache=False, logits_to_keep=1).logits[0, -1].float()

    def probabilities(self, prompt):
        return self.logits(prompt.token_ids)[prompt.choice_token_ids].softmax(0)

    def slow_greedy(self, prompt):
        """From `logits` alone, for references that change it."""
        written = []
        while len(written) < prompt.max_tokens and written[-1:] != [2]:
            written.append(self.logits(prompt.token_ids + written).argmax().item())
        return written

    def greedy(self, prompt):
        ids = torch.tensor([prompt.token_ids])
        written = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=prompt.max_tokens, do_sample=False
        )
        return written[0, ids.shape[1] :].tolist()


class RememberingStock(Stock):
    """For a test that compares several engines with one unchanging model."""

    def __init__(self, folder):
        super().__init__(folder)
        self._known = {}

    def logits(self, token_ids):
        return self._once(tuple(token_ids), super().logits, token_ids)

    def greedy(self, prompt):
        return self._once((tuple(prompt.token_ids), prompt.max_tokens), super().greedy, prompt)

    def _once(self, key, compute, argument):
        if key not in self._known:
            self._known[key] = compute(argument)
        return self._known[key]


def assert_matches_stock(engine, stock, queries):
    answers = answer_all(engine, queries)
    for query, answer in zip(queries, answers, strict=True):
        prompt = render(engine.renderer, query)[0]
        if query.choices:
            logits = stock.logits(prompt.token_ids)
            letters = prompt.choice_token_ids
            assert answer.probabilities == pytest.approx(logits[letters].softmax(0).tolist(), abs=1e-3)
            assert answer.logits == pytest.approx(logits[letters].tolist(), abs=1e-3)
            assert answer.mass == pytest.approx(logits.softmax(0)[letters].sum().item(), rel=1e-3)
            assert answer.top_is_letter == (logits.argmax().item() in letters)
            assert answer.choice == query.choices[logits[letters].argmax()]
        else:
            assert answer.token_ids == stock.greedy(prompt)
    return answers
