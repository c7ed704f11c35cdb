"""The adapter's logic, on a stand-in that has vLLM's limits and stock transformers' logits."""

import importlib.util
import itertools
import math
import os

import llguidance
import llguidance.torch
import pytest
import torch

from batchrun.core.errors import ErrorCode, Refusal
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.jobs.command_line import arguments_for, job_from
from batchrun.jobs.resume.meaning import first_facts, load_config_for
from batchrun.jobs.workers.devices import assign_for
from batchrun.runtime.engines.vllm.calls import Output
from batchrun.runtime.engines.vllm.engine import VllmEngine
from batchrun.runtime.engines.vllm.spec import arguments_in
from batchrun.runtime.models.config import read_config
from tests.support.command import prompts
from tests.support.engines import Stock, answer_all, ask, engine_of, load_config_of
from tests.support.models import edit_json, prose, save_model
from tests.support.vllm_cases import assert_agree, every_kind

BLOCK = 16


class StandIn:
    max_batch = 8

    def __init__(self, folder):
        self.config, self.numerics = read_config(load_config_of(folder).checkpoint, False), {}
        self.max_length, self.model = self.config.max_length, Stock(folder).model
        self.tokenizer = llguidance.LLTokenizer(str(folder / "tokenizer.json"), eos_token=2)
        self.running, self.blocks, self.added = {}, set(), []

    def add(self, name, token_ids, settings):
        if len(settings.get("logprob_token_ids", [])) > 128 or len(token_ids) >= self.max_length:
            raise ValueError("too many")
        self.added.append(dict(settings))
        self.running[name] = settings, self.outputs(name, token_ids, dict(settings))

    def abort(self, names):
        for name in names:
            del self.running[name]

    def step(self):
        batch = list(self.running.values())[: self.max_batch]
        assert not (any(x.get("logprobs") for x, _ in batch) and any("logprob_token_ids" in x for x, _ in batch))
        outputs = [next(each) for _, each in batch]
        self.abort([each.name for each in outputs if each.is_finished])
        return outputs

    def outputs(self, name, prompt, settings):
        starts = [tuple(prompt[:end]) for end in range(BLOCK, len(prompt), BLOCK)]
        cached = 0 if settings.get("skip_reading_prefix_cache") else BLOCK * sum(x in self.blocks for x in starts)
        self.blocks.update(starts)
        grammar, written = settings.get("grammar"), []
        matcher = grammar and llguidance.LLMatcher(self.tokenizer, llguidance.grammar_from("grammar", grammar))
        for count in itertools.count(1):
            with torch.no_grad():
                logits = self.model(torch.tensor([prompt + written])).logits[0]
            logprobs = logits.log_softmax(-1)
            written.append(token := self.choose(logits[-1].clone(), prompt, written, settings, matcher))
            shown = (
                settings.get("logprob_token_ids") or logprobs[-1].topk(settings.get("logprobs") or 0).indices.tolist()
            )
            scored = enumerate(prompt[1:]) if "prompt_logprobs" in settings else ()
            of_prompt = [{each: logprobs[at, each].item() if at >= cached else 0.0} for at, each in scored]
            is_last = count == settings["max_tokens"] or token in settings.get("stop_token_ids", ())
            yield Output(
                name, [token], [{x: logprobs[-1, x].item() for x in (token, *shown)}], of_prompt, cached, is_last
            )

    def choose(self, scores, prompt, written, settings, matcher):
        for token, bias in (settings.get("logit_bias") or {}).items():
            scores[token] += bias
        seen, penalty = list({*prompt, *written}), settings.get("repetition_penalty", 1)
        scores[seen] = torch.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
        for token in set(written):
            scores[token] -= settings["presence_penalty"] + settings["frequency_penalty"] * written.count(token)
        if matcher:
            bias = torch.tensor(list(matcher.compute_logit_bias()))
            scores[: len(bias)][bias == 0], scores[len(bias) :] = -math.inf, -math.inf
            matcher.consume_token(int(scores.argmax()))
        return int(scores.argmax())


@pytest.fixture
def engine(tiny_model):
    return VllmEngine(load_config_of(tiny_model, engine="vllm"), StandIn(tiny_model))


def test_every_kind_gets_our_own_engines_answer(engine, tiny_model):
    queries = every_kind()
    assert_agree(answer_all(engine, queries), answer_all(engine_of(tiny_model), queries))
    assert not engine.backend.running
    assert any(each.get("skip_reading_prefix_cache") for each in engine.backend.added)


@pytest.mark.slow
def test_more_names_than_vllm_reads_at_once(smol):
    engine = VllmEngine(load_config_of(smol, engine="vllm"), StandIn(smol))
    names = [x for x in map(engine.renderer.spelling, range(1000, 2000)) if x.isalpha()][:150]
    queries = [Query(Settings(scoring="name"), prompt="Say a word.", choices=names)]
    assert_agree(answer_all(engine, queries), answer_all(engine_of(smol), queries))
    assert len(engine.backend.added[0]["logprob_token_ids"]) == 128


def test_samples_have_seeds_of_their_own_that_follow_the_key(engine):
    for _ in range(2):
        answer_all(engine, [ask("the", max_tokens=1, temperature=1.0, n=2)] * 2)
    seeds = [each["seed"] for each in engine.backend.added]
    assert seeds[:4] == seeds[4:] and len(set(seeds)) == 4


def test_what_cannot_be_answered_is_an_error_and_the_rest_go_on(engine):
    engine.backend.max_length = 60
    bad = [ask(prose(0, 90)), ask("a", guidance=2.0), ask("a", temperature=3.0), ask("a", temperature=0.001)]
    *errors, answer = answer_all(engine, [*bad, ask("a", max_tokens=2)])
    assert [each.field for each in errors] == ["prompt", "guidance", "temperature", "temperature"]
    assert errors[0].code == ErrorCode.CACHE_TOO_SMALL and answer.generated_tokens == 2


def test_nothing_outlives_an_interrupt(engine):
    for ticket, query in enumerate(every_kind()):
        engine.submit(ticket, ("a", None), query)
    engine.step()
    assert len(engine.written_so_far(0).token_ids) == 1
    engine.drop_all()
    assert engine.is_idle and not engine.backend.running
    assert answer_all(engine, [ask("a", max_tokens=2, logprobs=1)])[0].generated_tokens == 2


def configured(model, **given):
    job = job_from({"manifest": "a", "model": str(model), "engine": "vllm"} | given)
    return job, load_config_for(job, None, with_weights=False)


@pytest.mark.parametrize(
    "given",
    [{"speculate": "ngram"}, {"precision": "int8"}, {"evidence": 2}, {"window": 9}, {"kernels": "plain"}],
    ids=str,
)
def test_a_flag_that_it_cannot_honour_is_named(tiny_model, given):
    with pytest.raises(Refusal, match=f"--engine vllm cannot honour --{next(iter(given))}"):
        configured(tiny_model, **given)


def test_only_options_that_change_answers_enter_the_meaning(tiny_model):
    def meaning(**given):
        return first_facts(configured(tiny_model, **given)[1], "fp32")

    own = meaning(engine="batchrun")
    assert meaning(engine_option=["enforce-eager=True", "block_size=64"]) == own
    assert meaning(engine_option={"quantization": "fp8"}) == own | {"vllm.quantization": '"fp8"'}
    assert meaning(engine_option="from_the_future=1") != own


def test_options_come_back_from_their_flags(tiny_model):
    given = {"hf_overrides": {"a": "b=c"}, "quantization": "1", "enforce_eager": False}
    job, _ = configured(tiny_model, engine_option=given)
    flags = [each.partition("=")[2] for each in arguments_for(job) if each.startswith("--engine-option")]
    assert arguments_in(configured(tiny_model, engine_option=flags)[0].engine) == given


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"engine_option": "dtype=half"}, "use --precision"),
        ({"engine_option": "enforce_eager"}, "KEY=VALUE"),
        ({"engine_option": "a=1", "engine": "batchrun"}, "needs --engine vllm"),
    ],
)
def test_bad_options_are_refused(tiny_model, given, message):
    with pytest.raises(Refusal, match=message):
        configured(tiny_model, **given)


def test_ranks_on_a_cpu_need_vllm(tiny_model):
    job, _ = configured(tiny_model, devices="cpu", gpus_per_worker=2)
    assert [(each.cpu_ranks, each.threads) for each in assign_for(job, [], 2, 8)] == [(2, 4)] * 2
    with pytest.raises(Refusal, match="needs a multiple of 2 GPUs"):
        assign_for(configured(tiny_model, devices="cpu", gpus_per_worker=2, engine="batchrun")[0], [], 2, 8)


@pytest.mark.skipif(bool(importlib.util.find_spec("vllm")), reason="vLLM is installed")
def test_without_vllm_the_flag_gives_the_install_command(quick_job):
    quick_job.write(prompts(1))
    quick_job.run("--engine", "vllm", status=2)
    assert "pip install 'vllm" in quick_job.log and not quick_job.output.exists()


def test_a_request_that_it_cannot_honour_stops_the_job_before_any_work(quick_job, tmp_path):
    (tmp_path / "vllm.py").touch()
    quick_job.write([*prompts(3), {"id": "x", "prompt": "a", "no_repeat_ngram": 3}])
    quick_job.run("--engine", "vllm", status=2, env={"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"})
    assert "line 4, field 'no_repeat_ngram'" in quick_job.log and not quick_job.output.exists()


def test_our_engine_names_the_flag_when_it_refuses_a_model(tmp_path):
    edit_json(save_model(tmp_path) / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    with pytest.raises(Refusal, match="--engine vllm may run it"):
        engine_of(tmp_path)
    assert read_config(load_config_of(tmp_path).checkpoint, for_own_networks=False).num_layers == 2
