"""A LULUV2 file's tensors: those of the base model, and those of its second pass."""

from functools import reduce
from operator import getitem

import torch

from batchrun.checkpoints.outline import second_passes
from batchrun.checkpoints.single_file import FileCheckpoint
from batchrun.runtime.models.single_file.lulu import SECOND_PASS, base_tensors
from batchrun.runtime.models.weights import Weights, in_files, in_memory, load_pickled


def lulu_weights(checkpoint: FileCheckpoint, precision: torch.dtype) -> tuple[Weights, Weights | None]:
    refuse, separate = checkpoint.refusal, checkpoint.options.pass2
    content = load_pickled(checkpoint.file, refuse)
    base = Weights(in_memory(base_tensors(content)), precision, refuse, is_free_form=True)
    if checkpoint.passes == 1:
        return base, None
    if separate and separate.suffix == ".safetensors":
        sources = in_files([separate], refuse)
    else:
        content = load_pickled(separate, refuse) if separate else content
        places = list(second_passes(content))
        if len(places) != 1:
            found = ", ".join("/".join(map(str, place)) for place in places) or "none"
            raise refuse(f"a second pass needs one dict with pass_embed and layer_gates (found: {found}); give --pass2")
        sources = in_memory(reduce(getitem, places[0], content))
    own = {name: source for name, source in sources.items() if str(name).startswith(SECOND_PASS)}
    return base, Weights(own, precision, lambda problem: refuse(f"in its second pass, {problem}"))
