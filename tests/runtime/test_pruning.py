"""TriAttention, against stock transformers with a cache that is pruned by the formula, in complex numbers."""

import json

import pytest
import torch

import batchrun
from batchrun.core.errors import Refusal
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.jobs.job import Job
from batchrun.training.fitting import write_kv_statistics
from tests.support.command import run_command, write_jsonl
from tests.support.engines import Stock, answer_all, engine_of

SAMPLE, PROMPT = list(range(20, 80)), list(range(100, 106))
FREQUENCIES = 1 / 10000 ** (torch.arange(8, dtype=torch.float64) / 8)


def as_complex(heads):
    return torch.complex(*heads.double().chunk(2, -1))


@pytest.fixture(scope="module")
def statistics(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("statistics")
    manifest = write_jsonl(folder / "sample.jsonl", [{"id": 1, "prompt_token_ids": SAMPLE}])
    write_kv_statistics(Job((manifest,), str(tiny_model), precision="fp32"), folder / "stats.pt", 1000)
    return folder / "stats.pt"


def test_the_statistics_are_of_the_queries_before_rope(tiny_model, statistics):
    stock, queries, stored = Stock(tiny_model), [], torch.load(statistics, weights_only=True)
    for layer in stock.model.model.layers:
        layer.self_attn.q_proj.register_forward_hook(lambda *call: queries.append(as_complex(call[2].view(-1, 4, 16))))
    stock.logits(SAMPLE)
    assert stored["metadata"].items() >= {"head_dim": 16, "rope_style": "half"}.items() and len(stored["stats"]) == 8
    for layer, head in stored["metadata"]["sampled_heads"]:
        own, found = queries[layer][:, head], stored["stats"][f"layer{layer:02}_head{head:02}"]
        expected = {"q_mean_real": own.mean(0).real, "q_mean_imag": own.mean(0).imag, "q_abs_mean": own.abs().mean(0)}
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0, check_dtype=False)


def slow_scores(stats, layers, positions, processed):
    """[key-value heads, keys], for keys at `positions` [key-value heads, keys]."""
    total = torch.zeros(positions.shape, dtype=torch.float64)
    for layer, rotated in enumerate(layers):
        for kv_head in range(2):
            at = positions[kv_head][:, None]
            keys, by_head = as_complex(rotated[kv_head]) * torch.exp(-1j * FREQUENCIES * at), []
            for found in (stats[f"layer{layer:02}_head{head:02}"] for head in (2 * kv_head, 2 * kv_head + 1)):
                mean = torch.complex(found["q_mean_real"], found["q_mean_imag"])
                ahead = [
                    (mean * keys.conj() * torch.exp(1j * FREQUENCIES * (processed - at + 2**n))).real.sum(1)
                    for n in range(17)
                ]
                score = torch.stack(ahead).mean(0) + ((found["q_abs_mean"] - mean.abs()) * keys.abs()).sum(1)
                by_head.append((score - score.mean()) / score.std(correction=0).clamp(min=1e-6))
            total[kv_head] += torch.stack(by_head).amax(0) / len(layers)
    return total


@torch.inference_mode()
def slow_pruned(stock, stats, prompt, count, budget, window):
    output = stock.model(torch.tensor([prompt]))
    cache, written = output.past_key_values, [output.logits[0, -1].argmax().item()]
    positions, kept, start = torch.arange(len(prompt)).expand(2, -1), max(budget - len(prompt), window), len(prompt)
    for position in range(len(prompt), len(prompt) + count - 1):
        if (length := positions.shape[1]) == start + kept + window:
            scores = slow_scores(
                stats, [x.keys[0, :, start:-window] for x in cache.layers], positions[:, start:-window], position
            )
            best = start + scores.topk(kept - window).indices.sort().values
            chosen = torch.cat(
                [torch.arange(start).expand(2, -1), best, torch.arange(length - window, length).expand(2, -1)], 1
            )
            positions = positions.gather(1, chosen)
            for layer in cache.layers:
                layer.keys, layer.values = (
                    x.gather(2, chosen[None, ..., None].expand(1, 2, -1, 16)) for x in (layer.keys, layer.values)
                )
        logits = stock.model(
            torch.tensor([written[-1:]]), position_ids=torch.tensor([[position]]), past_key_values=cache
        ).logits
        positions = torch.cat([positions, torch.full((2, 1), position)], 1)
        written.append(logits[0, -1].argmax().item())
    return written


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # Its successor is not in transformers 5.17.
@pytest.mark.parametrize("runs_ahead", [False, True])
def test_pruned_generations_match_the_slow_version_and_leave_their_shared_prefix_alone(
    tiny_model, statistics, runs_ahead
):
    stock, stats = Stock(tiny_model), torch.load(statistics, weights_only=True)["stats"]
    prompts = [[*PROMPT, 7], [*PROMPT, 8, 9], PROMPT + SAMPLE[:20]]  # The last is longer than the budget.
    queries = [Query(Settings(max_tokens=45, ignore_eos=True), prompt_token_ids=each) for each in prompts]
    # 60 slots: too few for the longest unpruned, and the last starts only once others have pruned.
    engine = engine_of(tiny_model, kv_stats=statistics, kv_budget=18, kv_window=4, cache_bytes=60 * 512)
    engine.runs_ahead = runs_ahead
    answers = answer_all(engine, queries)
    assert [each.token_ids for each in answers] == [slow_pruned(stock, stats, each, 45, 18, 4) for each in prompts]
    assert answers[2].reused_tokens == len(PROMPT)
    assert answer_all(engine_of(tiny_model, cache_bytes=60 * 512), queries)[2].code == "cache_too_small"
    assert answers[0].token_ids != answer_all(engine_of(tiny_model), queries)[0].token_ids


def test_pruning_is_part_of_the_meaning(job, tmp_path, warm_workers):
    job.write([{"id": 1, "prompt": "the rent", "max_tokens": 30}])
    run_command("kv-stats", *job.arguments("--to", tmp_path / "stats.pt"))
    batchrun.run(job.manifest, model=job.model, kv_stats=tmp_path / "stats.pt", kv_budget=24, kv_window=4)
    job.run("--kv-stats", tmp_path / "stats.pt", "--kv-budget", 25, "--kv-window", 4, status=2)
    assert "kv_pruning (budget 24, window 4 then, budget 25" in job.log


def test_what_cannot_be_pruned_is_refused(tiny_model, hybrid_model, statistics, tmp_path):
    stored = torch.load(statistics, weights_only=True)
    stored["metadata"]["sampled_heads"].append([7, 0])
    torch.save(stored, tmp_path / "other.pt")
    (tmp_path / "text.pt").write_text(json.dumps({}))
    for model, path, message in [
        (hybrid_model, statistics, "no recurrent layer"),
        (tiny_model, tmp_path / "other.pt", "not a statistics file for this model"),
        (tiny_model, tmp_path / "text.pt", "text.pt"),
    ]:
        with pytest.raises(Refusal, match=message):
            batchrun.Engine(model, kv_stats=path)
