"""`batchrun train-heads`, which trains draft heads for speculative decoding."""

from pathlib import Path
from typing import Any

import click

from batchrun.cli import options
from batchrun.cli.common import job_from_last_run, print_result
from batchrun.cli.help import Command


@click.command("train-heads", cls=Command)
@options.settings("manifest", "output")
@options.model("The model to train the heads for.", default_text="the latest run's")
@options.target_file("The .safetensors file to write.", required=True)
@options.flag("--kind", type=click.Choice(["mtp", "medusa"]), default="mtp", help="The kind of draft head.")
@options.flag("--heads", type=click.IntRange(1, 16), default=3, metavar="N", help="The number of heads, up to 16.")
@options.flag("--epochs", type=options.COUNT, default=2, metavar="N", help="Passes over the training tokens.")
@options.training_tokens(default=500_000)
@options.settings("devices")
@options.as_json
def train_heads(target: Path, kind: str, heads: int, epochs: int, tokens: int, as_json: bool, **flags: Any) -> int:
    """Train draft heads for --speculate.

    They learn from what the model generated in a job. The model itself stays frozen.
    """
    job = job_from_last_run(flags)
    from batchrun.training import fitting

    summary = fitting.train_heads(job, target, kind, num_heads=heads, epochs=epochs, most_tokens=tokens)
    accuracies = [f"{accuracy:.0%}" for accuracy in summary["held_out_accuracy"] if accuracy is not None]
    by_head = ", ".join(accuracies) or "not measured"
    lines = [
        f"Fitted on {summary['tokens']:,} tokens. Top-1 accuracy on held-out requests, by head: {by_head}",
        f"Use them with --speculate {kind} --draft {target}",
    ]
    print_result(summary, lines, as_json)
    return 0
