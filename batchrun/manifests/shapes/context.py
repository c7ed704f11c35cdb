"""What the modules of this package, each of which reads one other tool's shape of request, need to know of the job."""

import os
import re
from typing import NamedTuple

from batchrun.manifests.record import Fields

# A folder in the Hugging Face cache, like models--Qwen--Qwen3-4B/snapshots/<commit>. The group is the name.
_HUB_SNAPSHOT = re.compile(r"models--[^/]*?--([^/]+)/snapshots/[^/]+$")


class JobContext(NamedTuple):
    """The job's flags and model, with the two flags of `Reading` that concern earlier releases."""

    defaults: Fields  # The settings that flags give.
    model_name: str  # As `short_model_name` gives it.
    earlier_defaults: bool
    earlier_rules: bool

    def add_service_defaults(self, fields: Fields) -> None:
        """Fill in what OpenAI, Anthropic and Google take for a body that leaves it out, unless a flag gives it."""
        if self.earlier_defaults:
            return
        if "temperature" not in self.defaults:
            fields.setdefault("temperature", 1.0)
        if "max_tokens" not in self.defaults:
            fields.setdefault("max_tokens", "all")

    def is_other_model(self, model: object) -> bool:
        """Return whether a body names a model other than the job's. One that names none is for any model."""
        if self.earlier_rules or type(model) is not str:
            return False
        return short_model_name(model) != self.model_name


def short_model_name(model: str) -> str:
    """Return the last part of a model's name, which its hub name, its folder and its absolute path have in common."""
    path = os.path.abspath(model)
    snapshot = _HUB_SNAPSHOT.search(path)
    name = snapshot[1] if snapshot else os.path.basename(path)
    return name.lower().removesuffix(".gguf")
