"""Times a two-pass LULUV2 model of realistic shape, beside the original's loop: no cache, and one request at a time."""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import batchrun
from batchrun.jobs.job import Job
from batchrun.jobs.render import render_job
from benchmarks.measure import SMALL_MODEL, WORKLOAD_FOLDER, native_precision, print_table, processor, run_batchrun

# Qwen2-0.5B's shape, which the format's offline rule assumes, with the MLP factorised in shared banks.
HIDDEN, INNER, LAYERS, HEADS, KV_HEADS, DIM, VOCABULARY, BANK_RANK, RANK = 896, 4864, 24, 14, 2, 64, 151936, 512, 64

Tensors = dict[str, Tensor]


def random_checkpoint(dtype: torch.dtype) -> tuple[dict[str, Any], Tensors]:
    def matrix(outputs: int, inputs: int) -> Tensor:
        return (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)

    torch.manual_seed(0)
    ones = torch.ones(HIDDEN, dtype=dtype)
    model = {"model.embed_tokens.weight": matrix(VOCABULARY, HIDDEN), "model.norm.weight": ones}
    second = {"pass_embed": matrix(2, HIDDEN), "layer_gates": torch.zeros(LAYERS, dtype=dtype)}
    sizes = {"gate": (INNER, HIDDEN), "up": (INNER, HIDDEN), "down": (HIDDEN, INNER)}
    banks: dict[str, Any] = {
        name: {"A": matrix(outputs, BANK_RANK), "B": matrix(BANK_RANK, inputs).T.contiguous(), "modules": {}}
        for name, (outputs, inputs) in sizes.items()
    }
    for index in range(LAYERS):
        layer, adapter = f"model.layers.{index}", f"adapters.{index}"
        model |= {f"{layer}.{name}_layernorm.weight": ones for name in ("input", "post_attention")}
        for name, outputs in zip("qkvo", (HIDDEN, KV_HEADS * DIM, KV_HEADS * DIM, HIDDEN), strict=True):
            model[f"{layer}.self_attn.{name}_proj.weight"] = matrix(outputs, HIDDEN)
        for name, bank in banks.items():
            bank["modules"][f"{layer}.mlp.{name}_proj"] = {"c": torch.randn(BANK_RANK).to(dtype)}
        second |= {
            f"{adapter}.x_norm.weight": ones,
            f"{adapter}.cond_norm.weight": ones,
            f"{adapter}.gate": ones[0] - 1,
        }
        second |= {f"{adapter}.down.weight": matrix(RANK, 2 * HIDDEN), f"{adapter}.up.weight": matrix(HIDDEN, RANK)}
    return {"model": model, "shared_banks": banks, "second_pass": second}, second


def original_loop(checkpoint: dict[str, Any], second: Tensors) -> Callable[[list[int]], int]:
    """The next token, from both passes over the whole text. The head is spared all but the last position."""
    model, banks = checkpoint["model"], checkpoint["shared_banks"]

    def norm(states: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(states.float(), (HIDDEN,), eps=1e-6).to(states.dtype) * weight

    def layer(states: Tensor, index: int, cos: Tensor, sin: Tensor) -> Tensor:
        def factorised(inputs: Tensor, name: str) -> Tensor:
            bank = banks[name]
            return (inputs @ bank["B"] * bank["modules"][f"{prefix}.mlp.{name}_proj"]["c"]) @ bank["A"].T

        prefix = f"model.layers.{index}"
        normed = norm(states, model[f"{prefix}.input_layernorm.weight"])
        q, k, v = (
            (normed @ model[f"{prefix}.self_attn.{n}_proj.weight"].T).view(1, len(states), -1, DIM) for n in "qkv"
        )
        q, k = (each * cos + torch.cat([-each[..., DIM // 2 :], each[..., : DIM // 2]], -1) * sin for each in (q, k))
        mixed = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True, enable_gqa=True)
        states = states + mixed[0].transpose(0, 1).flatten(1) @ model[f"{prefix}.self_attn.o_proj.weight"].T
        normed = norm(states, model[f"{prefix}.post_attention_layernorm.weight"])
        return states + factorised(F.silu(factorised(normed, "gate")) * factorised(normed, "up"), "down")

    def next_token(ids: list[int]) -> int:
        states, firsts = model["model.embed_tokens.weight"][ids] + second["pass_embed"][0], []
        angles = (torch.arange(len(ids))[:, None, None] / 1e6 ** (torch.arange(0, DIM, 2) / DIM)).repeat(1, 1, 2)
        turns = angles.cos().to(states.dtype), angles.sin().to(states.dtype)
        for index in range(LAYERS):
            firsts.append(states := layer(states, index, *turns))
        states = states + second["pass_embed"][1]
        for index, first in enumerate(firsts):
            own = {name: second[f"adapters.{index}.{name}.weight"] for name in ("x_norm", "cond_norm", "down", "up")}
            joined = torch.cat([norm(states, own["x_norm"]), norm(first, own["cond_norm"])], 1)
            nudge = second[f"adapters.{index}.gate"].sigmoid() * (F.silu(joined @ own["down"].T) @ own["up"].T)
            states = states + second["layer_gates"][index].sigmoid() * (layer(states, index, *turns) - states) + nudge
        return int((model["model.embed_tokens.weight"] @ norm(states[-1], model["model.norm.weight"])).argmax())

    return next_token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--max-tokens", type=int, default=120)
    parser.add_argument("--every", type=int, default=97, help="the loop is timed on one in this many of its passes")
    given, precision = parser.parse_args(), native_precision()
    checkpoint, second = random_checkpoint(torch.bfloat16 if precision == "bf16" else torch.float32)

    with tempfile.TemporaryDirectory() as scratch:
        manifest, model = Path(scratch) / "jobs.jsonl", Path(scratch) / "model.pt"
        torch.save(checkpoint, model)
        rendered = render_job(Job((WORKLOAD_FOLDER / "prompts.jsonl",), SMALL_MODEL, limit=given.requests))
        prompts = [each["prompt_token_ids"] for each in rendered if isinstance(each, dict)]
        manifest.write_text("".join(json.dumps({"id": n, "prompt_token_ids": x}) + "\n" for n, x in enumerate(prompts)))
        ours = run_batchrun("--manifest", manifest, "--model", model, "--max-tokens", given.max_tokens)
        rows = batchrun.read_results(Path(scratch) / "jobs.results").to_pylist()

    # Each of the loop's passes stands alone, so an even sample of them gives its rate.
    passes = [
        (prompts[int(row["id"])] + row["token_ids"][:at], x) for row in rows for at, x in enumerate(row["token_ids"])
    ]
    sample, next_token = passes[:: given.every], original_loop(checkpoint, second)
    next_token(prompts[0])
    started = time.perf_counter()
    agreeing = sum(next_token(ids) == token for ids, token in sample)
    rate, our_rate = len(sample) / (time.perf_counter() - started), ours["generated_tokens"] / ours["run_s"]
    print(f"{precision}, {processor()}, {sum(map(len, prompts)) / len(prompts):.0f} prompt tokens on average\n")
    figures = [
        f"{our_rate:.1f} tokens/s",
        f"{rate:.2f} tokens/s",
        f"{our_rate / rate:.1f}",
        f"{agreeing} of {len(sample)}",
    ]
    print_table([["batchrun", "The original's loop", "Times as fast", "Same token"], figures])


if __name__ == "__main__":
    main()
