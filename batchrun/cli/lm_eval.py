"""`batchrun lm-eval`, which runs lm-evaluation-harness with batchrun as its model."""

import logging
import sys
from importlib.util import find_spec

import click

from batchrun.core.errors import Refusal

_REPLACED_MODELS = (None, "batchrun", "hf", "hf-auto", "huggingface")  # These take the same --model_args.
_NAME_THE_MODEL = "leave it out, and name the model with --model_args pretrained=NAME"
_HARNESS_COMMANDS = ("run", "ls", "validate")


@click.command(
    "lm-eval",
    add_help_option=False,  # The harness has its own help.
    context_settings={"ignore_unknown_options": True, "help_option_names": []},
)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def lm_eval(arguments: tuple[str, ...]) -> int:
    """Run lm-evaluation-harness on batchrun."""
    if find_spec("lm_eval") is None:
        raise Refusal("this command needs lm-evaluation-harness: pip install 'lm-eval>=0.4.13'")
    from lm_eval._cli import HarnessCLI
    from lm_eval.utils import setup_logging

    logging.disable(logging.NOTSET)  # The harness warns of settings that make a score incomparable.
    setup_logging()
    harness = HarnessCLI()
    has_command = bool(arguments) and arguments[0] in _HARNESS_COMMANDS
    sys.argv = ["lm-eval", *arguments] if has_command else ["lm-eval", "run", *arguments]  # It reads nothing else.
    parsed = harness.parse_args()
    if parsed.command == "run":
        if parsed.model not in _REPLACED_MODELS:
            raise Refusal(f"--model names the harness's back end, which is batchrun here; {_NAME_THE_MODEL}")
        import batchrun.harness.model  # noqa: F401  It registers the back end.

        parsed.model = "batchrun"
    try:
        harness.execute(parsed)
    except ValueError as error:
        if not str(error).startswith("Tasks not found"):
            raise
        raise Refusal(f"{error}; `batchrun lm-eval ls tasks` lists them, and --include_path adds your own") from error
    return 0
