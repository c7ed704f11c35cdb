"""The job's options needed to convert requests from other tools' formats. A "body" is an API request's JSON."""

import math
import os
import re
from typing import NamedTuple

from batchrun.manifests.record import Fields

# This matches a Hugging Face cache folder, like models--Qwen--Qwen3-4B/snapshots/<commit>, and captures "Qwen3-4B".
_HUB_SNAPSHOT = re.compile(r"models--[^/]*?--([^/]+)/snapshots/[^/]+$")


class JobContext(NamedTuple):
    """The job's default settings, its model, and its switches for compatibility with earlier releases."""

    defaults: Fields  # The request settings from command-line flags.
    model_name: str  # The job's model, as `short_model_name` returns it.
    # Use the default settings of releases up to 0.3. See `ParseOptions` in `manifests/parser.py`.
    earlier_defaults: bool
    earlier_rules: bool  # Use the laxer input checks of those releases.
    first_format: float = math.inf  # The format in which the output was begun, which decides the kinds that it has.

    def add_service_defaults(self, fields: Fields) -> None:
        """Apply the defaults of OpenAI, Anthropic and Google to settings that neither the body nor a flag gives."""
        if self.earlier_defaults:
            return
        if "temperature" not in self.defaults:
            fields.setdefault("temperature", 1.0)
        if "max_tokens" not in self.defaults:
            fields.setdefault("max_tokens", "all")

    def is_other_model(self, model: object) -> bool:
        """Return whether a body names a model other than the job's. A body without a model suits any model."""
        if self.earlier_rules or type(model) is not str:
            return False
        return short_model_name(model) != self.model_name


def short_model_name(model: str) -> str:
    """Return a name that is the same however the model is given: "qwen3-4b" for Qwen/Qwen3-4B or /models/Qwen3-4B."""
    path = os.path.abspath(model)
    snapshot = _HUB_SNAPSHOT.search(path)
    name = snapshot[1] if snapshot else os.path.basename(path)
    return name.lower().removesuffix(".gguf")
