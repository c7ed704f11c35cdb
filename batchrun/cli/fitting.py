"""The commands that fit a file to a model."""

from pathlib import Path
from typing import Any

import click

from batchrun.cli import options
from batchrun.cli.common import gold_of, job_as_last_time, show
from batchrun.cli.quality import skip_unmatched_option
from batchrun.jobs.command_line import job_from


def _tokens_option(default: int) -> options.Decorator:
    help_text = f"About the most tokens to learn from.  [default: {default:,}]"
    return click.option("--tokens", type=options.COUNT, default=default, metavar="N", help=help_text)


@click.command("train-heads")
@options.flags("manifest", "output")
@options.model_option(help="[default: the latest run's]")
@click.option("--to", "target", type=options.PATH, required=True, help="The .safetensors file to write.")
@click.option("--kind", type=click.Choice(["mtp", "medusa"]), default="mtp", help="[default: mtp]")
@click.option("--heads", type=click.IntRange(1, 16), default=3, metavar="N", help="[default: 3]")
@click.option("--epochs", type=options.COUNT, default=2, metavar="N", help="[default: 2]")
@_tokens_option(500_000)
@options.flags("devices")
@options.json_option
def train_heads(target: Path, kind: str, heads: int, epochs: int, tokens: int, as_json: bool, **flags: Any) -> int:
    """Fits heads for --speculate on the frozen model, from what it wrote in a job."""
    job = job_as_last_time(flags)
    from batchrun.training.fitting import train_heads

    found = train_heads(job, target, kind, heads, epochs, tokens)
    shares = ", ".join(f"{share:.0%}" for share in found["held_out_accuracy"] if share is not None) or "not measured"
    lines = [f"Fitted on {found['tokens']:,} tokens. Right first guesses on held-out requests, by head: {shares}"]
    show(found, [*lines, f"Use them with --speculate {kind} --draft {target}"], as_json)
    return 0


@click.command("kv-stats")
@options.default_model_option
@options.flags(*options.PROMPTS, "loading")
@click.option("--to", "target", type=options.PATH, required=True, help="The statistics file to write.")
@_tokens_option(20_000)
@options.json_option
def kv_stats(target: Path, tokens: int, as_json: bool, **flags: Any) -> int:
    """Measures the model's queries on a manifest's prompts, for --kv-stats."""
    job = job_from(flags)
    from batchrun.training.fitting import write_kv_statistics

    found = write_kv_statistics(job, target, tokens)
    show(found, [f"Measured on {found['tokens']:,} tokens. Use it with --kv-stats {target}"], as_json)
    return 0


@click.command()
@options.default_model_option
@options.flags("manifest", "task", "encoding", "columns", "table", "model_files", "loading")
@options.gold_options
@skip_unmatched_option
@click.option("--to", "target", type=options.PATH, required=True, help="The task file to write.")
@click.option(
    "--max-cost",
    type=click.FloatRange(min=1),
    default=5,
    metavar="TIMES",
    help="Skip ways that take more tokens than this many times the task's own.  [default: 5]",
)
@options.json_option
def tune(target: Path, max_cost: float, skip_unmatched: bool, as_json: bool, **flags: Any) -> int:
    """Tries the ways to ask each of a task's decisions on gold rows, and writes a task with the best."""
    gold_files = flags["gold_file"]
    gold, job = gold_of(flags, job_from), job_from(flags)
    import msgspec

    from batchrun.quality.tuning import tuning_lines
    from batchrun.training.tune.race import tune_task

    found = tune_task(job, gold, target, max_cost, gold_files, skip_unmatched)
    show(msgspec.to_builtins(found), [*tuning_lines(found), f"Run it with --task {target}"], as_json)
    return 0


ALL = [tune, train_heads, kv_stats]
