"""`batchrun ask`, which answers one prompt or chats, without an input file. The implementation is in `chat.py`."""

from pathlib import Path
from typing import Any

import click

from batchrun.cli import options
from batchrun.cli.common import ERROR_ROWS_STATUS
from batchrun.cli.help import Command
from batchrun.jobs.command_line import blank_job, job_from


@click.command(cls=Command)
@click.argument("prompt", required=False)
@options.flag("--document", type=options.PATH, help="A file that PROMPT is a question about.")
@options.flag("--choice", "choices", multiple=True, help="An option, which makes it a decision. Give at least two.")
@options.flag("--echo", is_flag=True, help="Print the prompt first, as the model reads it.")
@options.flag("--show-special", is_flag=True, help="Print special tokens too, and any thought.")
@options.settings("model", "model_files", "request", "loading", "engine")
@options.as_json
def ask(
    prompt: str | None,
    document: Path | None,
    choices: tuple[str, ...],
    echo: bool,
    show_special: bool,
    as_json: bool,
    **flags: Any,
) -> int:
    """Stream the answer to one prompt, or hold a chat.

    If PROMPT is -, it is read from standard input. Without a PROMPT, each line of input is a turn of a chat.
    """
    job = job_from(flags, blank_job())
    from batchrun.cli.chat import Display, converse  # This imports torch, so the flags are validated first.

    has_errors = converse(
        job,
        prompt,
        document=document,
        choices=choices,
        display=Display(as_json=as_json, echo=echo, show_special=show_special),
        has_preset=bool(flags["preset"]),
    )
    return ERROR_ROWS_STATUS if has_errors else 0
