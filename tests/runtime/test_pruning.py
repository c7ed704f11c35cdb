"""Tests KV cache pruning with TriAttention, against a slow version that prunes transformers' cache.

TriAttention keeps a generation's KV cache within a budget. It scores each key by how much future queries are likely to
attend to it, from stored statistics of the queries. The prompt and a window of the newest keys always stay.

The `slow_*` functions apply the scoring formula directly, treating each pair of dimensions as a complex number.
"""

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
from tests.support.engines import Reference, answer_all, engine_of

SAMPLE = list(range(20, 80))  # The prompt on which the query statistics are measured.
PROMPT = list(range(100, 106))
# These describe the tiny test model.
NUM_HEADS = 4
NUM_KV_HEADS = 2
HEAD_DIM = 16
SLOT_BYTES = 512  # The size of one slot, which is the space for one token in the KV cache.
FREQUENCIES = 1 / 10000 ** (torch.arange(8, dtype=torch.float64) / 8)  # RoPE has one for each of HEAD_DIM / 2 pairs.


def as_complex(heads):
    """Join each pair of dimensions that RoPE rotates together into one complex number."""
    return torch.complex(*heads.double().chunk(2, -1))


@pytest.fixture(scope="module")
def statistics(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("statistics")
    manifest = write_jsonl(folder / "sample.jsonl", [{"id": 1, "prompt_token_ids": SAMPLE}])
    write_kv_statistics(Job((manifest,), str(tiny_model), precision="fp32"), folder / "stats.pt", most_tokens=1000)
    return folder / "stats.pt"


def test_the_statistics_are_of_the_queries_before_rope(tiny_model, statistics):
    reference = Reference(tiny_model)
    queries_by_layer = []

    def record_queries(module, inputs, output):
        queries_by_layer.append(as_complex(output.view(-1, NUM_HEADS, HEAD_DIM)))

    for layer in reference.model.model.layers:
        layer.self_attn.q_proj.register_forward_hook(record_queries)
    reference.logits(SAMPLE)

    stored = torch.load(statistics, weights_only=True)
    assert stored["metadata"]["head_dim"] == HEAD_DIM
    assert stored["metadata"]["rope_style"] == "half"
    assert len(stored["stats"]) == 8  # There are two layers of four heads.
    for layer, head in stored["metadata"]["sampled_heads"]:
        queries = queries_by_layer[layer][:, head]
        mean = queries.mean(0)
        expected = {"q_mean_real": mean.real, "q_mean_imag": mean.imag, "q_abs_mean": queries.abs().mean(0)}
        head_stats = stored["stats"][f"layer{layer:02}_head{head:02}"]
        torch.testing.assert_close(head_stats, expected, atol=1e-4, rtol=0, check_dtype=False)


def slow_head_scores(head_stats, keys, distances):
    """Return one query head's standardised scores for unrotated `keys`, which lie `distances` tokens back."""
    mean = torch.complex(head_stats["q_mean_real"], head_stats["q_mean_imag"])
    future_products = []
    for exponent in range(17):  # Place the mean query 1, 2, 4, ..., 65536 tokens ahead.
        rotation = torch.exp(1j * FREQUENCIES * (distances + 2**exponent))
        future_products.append((mean * keys.conj() * rotation).real.sum(1))
    # The spread grows as queries vary in direction. That part of the score is estimated from the key's magnitude alone.
    query_spread = head_stats["q_abs_mean"] - mean.abs()
    scores = torch.stack(future_products).mean(0) + (query_spread * keys.abs()).sum(1)
    return (scores - scores.mean()) / scores.std(correction=0).clamp(min=1e-6)


def slow_scores(stats, keys_by_layer, positions, num_processed):
    """Return the scores [KV heads, keys] of the rotated keys at `positions` [KV heads, keys].

    `num_processed` is the length of the sequence so far. A KV head takes the higher score of its two query heads, and
    the result is the mean over the layers.
    """
    total = torch.zeros(positions.shape, dtype=torch.float64)
    for layer, rotated_keys in enumerate(keys_by_layer):
        for kv_head in range(NUM_KV_HEADS):
            key_positions = positions[kv_head][:, None]
            keys = as_complex(rotated_keys[kv_head]) * torch.exp(-1j * FREQUENCIES * key_positions)  # This undoes RoPE.
            scores_by_head = [
                slow_head_scores(stats[f"layer{layer:02}_head{head:02}"], keys, num_processed - key_positions)
                for head in (2 * kv_head, 2 * kv_head + 1)
            ]
            total[kv_head] += torch.stack(scores_by_head).amax(0) / len(keys_by_layer)
    return total


def range_per_kv_head(start, end):
    """Return the range from `start` to `end`, repeated for each KV head: [KV heads, end - start]."""
    return torch.arange(start, end).expand(NUM_KV_HEADS, -1)


@torch.inference_mode()
def slow_pruned(reference, stats, prompt, count, budget, window):
    """Generate `count` greedy tokens with transformers, and prune its cache whenever that is full."""
    output = reference.model(torch.tensor([prompt]))
    cache = output.past_key_values
    generated = [output.logits[0, -1].argmax().item()]
    positions = range_per_kv_head(0, len(prompt))  # The position of each key in the cache.
    num_kept = max(budget - len(prompt), window)  # The number of generated tokens that survive a pruning.
    prunable = slice(len(prompt), -window)
    for position in range(len(prompt), len(prompt) + count - 1):
        length = positions.shape[1]
        if length == len(prompt) + num_kept + window:  # The cache may grow by `window` tokens between prunings.
            keys_by_layer = [layer.keys[0, :, prunable] for layer in cache.layers]
            scores = slow_scores(stats, keys_by_layer, positions[:, prunable], position)
            best = len(prompt) + scores.topk(num_kept - window).indices.sort().values
            prompt_indices = range_per_kv_head(0, len(prompt))
            window_indices = range_per_kv_head(length - window, length)
            kept = torch.cat([prompt_indices, best, window_indices], 1)
            positions = positions.gather(1, kept)
            indices = kept[None, ..., None].expand(1, NUM_KV_HEADS, -1, HEAD_DIM)
            for layer in cache.layers:
                layer.keys = layer.keys.gather(2, indices)
                layer.values = layer.values.gather(2, indices)
        newest = torch.tensor([generated[-1:]])
        logits = reference.model(newest, position_ids=torch.tensor([[position]]), past_key_values=cache).logits
        positions = torch.cat([positions, range_per_kv_head(position, position + 1)], 1)
        generated.append(logits[0, -1].argmax().item())
    return generated


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # transformers 5.17 lacks its replacement.
@pytest.mark.parametrize("runs_ahead", [False, True])
def test_pruned_generations_match_the_slow_version_and_leave_their_shared_prefix_alone(
    tiny_model, statistics, runs_ahead
):
    reference = Reference(tiny_model)
    stats = torch.load(statistics, weights_only=True)["stats"]
    prompts = [[*PROMPT, 7], [*PROMPT, 8, 9], PROMPT + SAMPLE[:20]]  # The last is longer than the budget.
    queries = [Query(Settings(max_tokens=45, ignore_eos=True), prompt_token_ids=prompt) for prompt in prompts]
    # With 60 slots, the last request cannot finish without pruning, and can start only after the others have pruned.
    engine = engine_of(tiny_model, kv_stats=statistics, kv_budget=18, kv_window=4, cache_bytes=60 * SLOT_BYTES)
    engine.runs_ahead = runs_ahead  # If true, it launches each step before receiving the previous step's tokens.
    answers = answer_all(engine, queries)
    expected = [slow_pruned(reference, stats, prompt, count=45, budget=18, window=4) for prompt in prompts]
    assert [answer.token_ids for answer in answers] == expected
    assert answers[2].reused_tokens == len(PROMPT)
    # Without pruning the cache is too small, and with a larger one the answer differs.
    assert answer_all(engine_of(tiny_model, cache_bytes=60 * SLOT_BYTES), queries)[2].code == "cache_too_small"
    assert answers[0].token_ids != answer_all(engine_of(tiny_model), queries)[0].token_ids


def test_pruning_is_part_of_the_model_identity(job, tmp_path, warm_workers):
    job.write([{"id": 1, "prompt": "the rent", "max_tokens": 30}])
    run_command("kv-stats", *job.arguments("--to", tmp_path / "stats.pt"))
    batchrun.run(job.manifest, model=job.model, kv_stats=tmp_path / "stats.pt", kv_budget=24, kv_window=4)
    # The output folder records the budget, so resuming with a different one is refused (exit status 2).
    job.run("--kv-stats", tmp_path / "stats.pt", "--kv-budget", 25, "--kv-window", 4, status=2)
    assert "kv_pruning (budget 24, window 4 then, budget 25" in job.log


def test_a_model_with_recurrent_layers_is_refused(hybrid_model, statistics):
    with pytest.raises(Refusal, match="no recurrent layer"):
        batchrun.Engine(hybrid_model, kv_stats=statistics)


def test_the_statistics_of_another_model_are_refused(tiny_model, statistics, tmp_path):
    stored = torch.load(statistics, weights_only=True)
    stored["metadata"]["sampled_heads"].append([7, 0])  # This is [layer, head], and the model has only two layers.
    torch.save(stored, tmp_path / "other.pt")
    with pytest.raises(Refusal, match="not a statistics file for this model"):
        batchrun.Engine(tiny_model, kv_stats=tmp_path / "other.pt")


def test_a_file_that_torch_did_not_write_is_refused(tiny_model, tmp_path):
    (tmp_path / "text.pt").write_text(json.dumps({}))
    with pytest.raises(Refusal, match=r"text\.pt"):
        batchrun.Engine(tiny_model, kv_stats=tmp_path / "text.pt")
