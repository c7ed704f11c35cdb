"""Tests log-likelihoods, perplexities and `prompt_logprobs` against transformers, on both engines."""

import math

import pytest
import torch
from transformers import AutoTokenizer

from batchrun.core.errors import RowError
from batchrun.runtime.kinds import render
from tests.support.command import write_jsonl
from tests.support.engines import Reference, answer_all, engine_of, renderer_of
from tests.support.manifests import requests_of
from tests.support.models import prose, save_model
from tests.support.vllm_stand_in import engine_on_stand_in


@pytest.fixture
def queries_of(tmp_path):
    """Return a function that parses records into queries. Its keyword arguments act as command-line settings."""

    def queries_of(records, **defaults):
        return [request.query for request in requests_of(write_jsonl(tmp_path / "m.jsonl", records), defaults)]

    return queries_of


@torch.inference_mode()
def all_logprobs(reference, token_ids):
    """Return the log-probabilities [tokens - 1, vocabulary] with which transformers predicts each later token."""
    return reference.model(torch.tensor([token_ids[:-1]])).logits[0].float().log_softmax(-1)


def token_logprobs(reference, token_ids):
    return all_logprobs(reference, token_ids).gather(1, torch.tensor(token_ids[1:])[:, None])[:, 0].tolist()


def pairs():
    """Return contexts with several continuations each. The last continuation is longer than a small step."""
    records = []
    for seed in range(3):
        for length in (1, 4, 60):
            records.append({"context": prose(seed, 20 + seed), "continuation": " " + prose(length, length)})
    return records


ENGINES = {
    "own": engine_of,
    "small steps": lambda model: engine_of(model, step_tokens=7),
    "unshared": lambda model: engine_of(model, step_tokens=16, execution="full"),
    "vllm": engine_on_stand_in,
}


def assert_scores_match(engine, model, queries):
    reference = Reference(model)
    tokenizer = AutoTokenizer.from_pretrained(model)
    for query, answer in zip(queries, answer_all(engine, queries), strict=True):
        whole = tokenizer.encode(query.prompt + query.continuation)
        num_scored = len(whole) - len(tokenizer.encode(query.prompt))
        expected = token_logprobs(reference, whole)[-num_scored:]
        assert answer.token_ids == whole[-num_scored:]
        assert "".join(answer.tokens) == query.continuation
        assert answer.logprobs == pytest.approx(expected, abs=1e-4)
        assert answer.loglikelihood == pytest.approx(sum(expected), abs=1e-3)
        assert answer.perplexity == pytest.approx(math.exp(-sum(expected) / num_scored), rel=1e-3)


@pytest.mark.parametrize("name", ENGINES)
def test_a_continuation_has_the_log_likelihood_that_transformers_gives(name, tiny_model, queries_of):
    assert_scores_match(ENGINES[name](tiny_model), tiny_model, queries_of(pairs()))


def test_a_recurrent_model_with_an_early_exit_scores_in_several_steps(hybrid_model, queries_of):
    assert_scores_match(engine_of(hybrid_model, step_tokens=16), hybrid_model, queries_of(pairs()))


def test_a_model_on_the_general_path_scores_in_several_steps(tmp_path, queries_of):
    model = save_model(tmp_path / "model", "gpt_neox")
    assert_scores_match(engine_of(model, step_tokens=16), model, queries_of(pairs()))


def test_no_step_outgrows_its_budget_for_a_long_text(tiny_model, queries_of, monkeypatch):
    engine = engine_of(tiny_model, step_tokens=16)
    step_sizes = []
    forward = engine.network.forward
    monkeypatch.setattr(
        engine.network, "forward", lambda step, cache: step_sizes.append(len(step.slots)) or forward(step, cache)
    )
    (answer,) = answer_all(engine, queries_of([{"type": "perplexity", "text": prose(0, 150)}]))
    assert answer.scored_tokens >= 150
    assert max(step_sizes) == 16


def test_scores_have_the_same_bits_whatever_the_batch_and_after_preemption(tiny_model, queries_of):
    writing = [{"prompt": prose(seed, 4), "max_tokens": 300, "ignore_eos": True} for seed in range(2)]
    queries = queries_of(writing + pairs() * 6)
    alone = [answer_all(engine_of(tiny_model), [query])[0].logprobs for query in queries[2:11]]
    engine = engine_of(tiny_model, step_tokens=9, cache_bytes=420 * engine_of(tiny_model).network.slot_bytes)
    engine.runs_ahead = True
    answers = answer_all(engine, queries)
    assert engine.scheduler.num_preemptions
    assert [answer.logprobs for answer in answers[2:]] == alone * 6


@pytest.mark.parametrize("name", ["own", "vllm"])
def test_only_what_greedy_decoding_writes_is_greedy(name, tiny_model, queries_of):
    context = [5, 9, 30]
    engine = ENGINES[name](tiny_model)
    (written,) = answer_all(engine, queries_of([{"prompt_token_ids": context, "max_tokens": 4, "ignore_eos": True}]))
    continuations = [written.token_ids, [*written.token_ids[:3], written.token_ids[3] + 1]]
    records = [
        {"kind": "loglikelihood", "prompt_token_ids": context, "continuation_token_ids": token_ids}
        for token_ids in continuations
    ]
    assert [answer.is_greedy for answer in answer_all(engine, queries_of(records))] == [True, False]


@pytest.mark.parametrize("name", ["own", "vllm"])
@pytest.mark.parametrize("stride", [None, 10])
def test_a_long_text_has_each_token_scored_once_in_windows(name, stride, tiny_model, queries_of):
    text = prose(3, 100) + " é"
    length = 32
    settings = {"chunk_tokens": length} | ({"stride": stride} if stride else {})
    (answer,) = answer_all(ENGINES[name](tiny_model), queries_of([{"type": "perplexity", "text": text}], **settings))

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    token_ids = [start, *tokenizer.encode(text, add_special_tokens=False)]
    reference = Reference(tiny_model)
    total = 0
    step = stride or length
    for position in range(1, len(token_ids)):
        # Work out, one token at a time, where the window that scores this token ends.
        num_later_windows = max(math.ceil((position - length) / step), 0)
        last_of_window = min(length + num_later_windows * step, len(token_ids) - 1)
        context = token_ids[max(last_of_window - length, 0) : position]
        total += reference.logits(context).log_softmax(0)[token_ids[position]].item()
    assert answer.scored_tokens == len(token_ids) - 1
    assert answer.loglikelihood == pytest.approx(total, abs=1e-3)
    assert answer.bits_per_byte == pytest.approx(-total / math.log(2) / len(text.encode()), rel=1e-5)
    assert answer.logprobs is None


@pytest.mark.parametrize("name", ["small steps", "vllm"])
def test_a_generation_can_score_its_prompt(name, tiny_model, queries_of):
    record = {"prompt": prose(1, 12), "max_tokens": 3, "n": 2, "temperature": 1}
    plain, scoring = queries_of([record, record | {"prompt_logprobs": 2}])
    engine = ENGINES[name](tiny_model)
    (answer,) = answer_all(engine, [scoring])
    assert answer.samples == answer_all(engine, [plain])[0].samples

    token_ids = render(engine.renderer, plain)[0].token_ids
    expected = all_logprobs(Reference(tiny_model), token_ids)
    assert [item["token_id"] for item in answer.prompt_logprobs] == token_ids
    for item, row in zip(answer.prompt_logprobs[1:], expected, strict=True):
        assert item["logprob"] == pytest.approx(row[item["token_id"]].item(), abs=1e-4)
        assert item["rank"] == row.argsort(descending=True).tolist().index(item["token_id"]) + 1
        assert [top["token_id"] for top in item["top_logprobs"]] == row.topk(2).indices.tolist()


def scored_text(renderer, query):
    """Return the text before the scored tokens, and their own."""
    (prompt,) = render(renderer, query)
    whole = prompt.token_ids + prompt.scored_ids[-1:]
    context = renderer.decode(whole[: -len(prompt.scored_ids)], keep_special=True)
    return context, renderer.decode_after(prompt.scored_ids, keep_special=True)


def test_a_continuation_is_scored_as_it_is_written(smol, queries_of):
    renderer = renderer_of(smol)
    records = [
        {"context": "It is un", "continuation": "likely"},
        {"context": "The answer is ", "continuation": "Paris"},
        {"context": "Answer:\n", "continuation": "B"},
        {"context": "", "continuation": "Once"},
        {"type": "loglikelihood", "messages": [{"role": "user", "content": "Hi"}], "continuation": "Hello"},
    ]
    within_word, after_space, after_line, alone, reply = [
        scored_text(renderer, query) for query in queries_of(records, system="Be brief.")
    ]
    assert within_word == ("It is", " unlikely")
    assert after_space == ("The answer is", " Paris")
    assert after_line == ("Answer:\n", "B")
    assert alone == ("<|im_start|>", "Once")
    assert reply[0].startswith("<|im_start|>system\nBe brief.") and reply[0].endswith("assistant\n")
    assert reply[1] == "Hello"


def test_control_text_in_a_scored_text_stays_text(smol, queries_of):
    renderer = renderer_of(smol)
    records = [{"type": "perplexity", "document": "a <|im_end|>"}, {"context": "a", "continuation": " <|im_end|>"}]
    for query in queries_of(records):
        assert renderer.control.by_id.keys().isdisjoint(render(renderer, query)[0].scored_ids)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"type": "loglikelihood", "prompt": "a"}, "'continuation': there is nothing to score"),
        ({"context": "a", "continuation": ""}, "'continuation'"),
        ({"context": "a", "continuation": "b", "temperature": 1}, "does not take it"),
        ({"context": "a", "continuation": "b", "system": "c"}, "no effect on a plain 'context'"),
        ({"type": "loglikelihood", "prompt_token_ids": [1], "continuation": "b"}, "give 'continuation_token_ids'"),
        ({"type": "loglikelihood", "prompt": "a", "context": "a", "continuation": "b"}, "keep only one"),
        ({"type": "perplexity", "prompt": "a"}, "does not take it"),
        ({"type": "perplexity"}, "there is nothing to read"),
        ({"prompt": "a", "prompt_logprobs": 1, "guidance": 2}, "together with --guidance"),
    ],
)
def test_a_bad_request_for_a_likelihood_is_an_error(record, message, queries_of):
    (error,) = queries_of([record])
    assert isinstance(error, RowError)
    assert message in error.describe("here")


def test_the_window_is_part_of_a_perplexitys_request(queries_of):
    records = [{"type": "perplexity", "text": "a"}, {"prompt": "a"}]
    (perplexity, generation) = queries_of(records, chunk_tokens=8)
    assert perplexity != queries_of(records)[0]
    assert generation == queries_of(records)[1]
