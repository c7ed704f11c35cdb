"""Packs a prompt's hidden states as safetensors, for --tap-layers and --pass1-logits.

A tap is a layer whose output is saved. `assembly.py` asks for the files while a branch still holds its KV cache slots.
"""

import torch
from safetensors.torch import save

from batchrun.core.requests import content_hash
from batchrun.core.settings.table import Settings
from batchrun.runtime.answers.tasks import Branch
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.network import KVCache
from batchrun.runtime.prompts.renderer import Prompt

_MAX_RECENT_NAMES = 4096
_NAME_LENGTH = 32  # A file's name is the hash of its inputs, cut to this number of digits.


class Taps:
    """Serialises the hidden states (the residual stream) that are stored alongside the KV cache."""

    def __init__(self, decoder: Decoder, cache: KVCache) -> None:
        self._decoder = decoder
        self._cache = cache
        self._recent_names: dict[str, None] = {}  # This dict serves as an ordered set, oldest first.

    def files(self, prompt: Prompt, slots: list[int], settings: Settings) -> dict[str, bytes | None]:
        """Return a prompt's files, keyed by name: one for its document, if it has one, and one for the other tokens.

        A file that was returned recently, such as that of a shared document, maps to None and is not packed again.
        """
        length = len(prompt.token_ids)
        if prompt.prefix_length:
            parts = [slice(0, prompt.prefix_length), slice(prompt.prefix_length, length)]
        else:
            parts = [slice(0, length)]
        pictures = [(start, picture.image.sha256, picture.image.page) for start, picture in prompt.pictures]

        files: dict[str, bytes | None] = {}
        for rows in parts:
            # The states depend on all earlier tokens too, so hash the prompt from its start.
            hash_inputs = [prompt.token_ids[: rows.stop], rows.start, pictures, settings.tap_layers, settings.tap_norm]
            name = content_hash(hash_inputs)[:_NAME_LENGTH]
            files[name] = None if name in self._recent_names else self._pack(prompt, slots, rows, settings)

        self._recent_names |= dict.fromkeys(files)
        while len(self._recent_names) > _MAX_RECENT_NAMES:
            oldest = next(iter(self._recent_names))
            del self._recent_names[oldest]
        return files

    def forget_names(self) -> None:
        """Pack every file again from now on, since those that were returned may never have reached the job."""
        self._recent_names.clear()

    def _pack(self, prompt: Prompt, slots: list[int], rows: slice, settings: Settings) -> bytes:
        """Return a file with the states [tokens, hidden] of the prompt's tokens in `rows`, at each tapped layer."""
        decoder = self._decoder
        residuals = self._cache.residuals
        row_slots = slots[rows]
        # `residuals[n]` holds the states after n layers, so the output of the 0-based `layer` is at `layer + 1`.
        states = {str(layer): residuals[layer + 1][row_slots] for layer in settings.tap_layers}
        if settings.tap_norm == "final":
            states = {name: decoder.final_normed(tensor) for name, tensor in states.items()}
        states["final"] = decoder.final_normed(residuals[decoder.config.num_layers][row_slots])

        tensors = {name: tensor.to("cpu", decoder.kernels.dtype) for name, tensor in states.items()}
        tensors["token_ids"] = torch.tensor(prompt.token_ids[rows])
        metadata = {"first_position": str(rows.start)}
        if rows.stop == len(prompt.token_ids) and prompt.text is not None:
            metadata["prompt"] = prompt.text
        return save(tensors, metadata)

    def first_pass(self, branch: Branch) -> dict[str, bytes | None]:
        """Return a file with the logits after the first pass of a model that runs its layers twice.

        It has one row for each position that predicted a token of the answer.
        """
        decoder = self._decoder
        path = branch.path
        # A decision generates no tokens but is read at one position, so a single dummy token represents it.
        answer_ids = branch.generation.token_ids if branch.generation else [0]
        # Each answer token is predicted at the position before it, starting with the prompt's last token.
        slots = path.leaf.slots_before(path.prompt_length + len(answer_ids) - 1)
        read_slots = slots[-len(answer_ids) :]
        first_pass_depth = decoder.config.num_layers // 2  # `num_layers` counts the layers of both passes.
        states = self._cache.residuals[first_pass_depth][read_slots]
        logits = decoder.logits(decoder.final_normed(states).to(decoder.kernels.dtype))
        name = content_hash(["pass1", branch.prompt.token_ids, answer_ids[:-1]])[:_NAME_LENGTH]
        tensors = {"pass1_logits": logits.float().cpu()}
        metadata = {"first_position": str(path.prompt_length - 1)}
        return {name: save(tensors, metadata)}
