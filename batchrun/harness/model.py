"""The harness's view of a model that batchrun runs: its three kinds of request, each answered as one job."""

import math
from itertools import islice
from typing import Any

import lm_eval.models  # noqa: F401  The harness registers its own back ends only while it knows of no other.
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from batchrun.core.errors import Refusal
from batchrun.core.kinds import LOGLIKELIHOOD
from batchrun.harness.answering import answer
from batchrun.harness.arguments import read_arguments
from batchrun.harness.generation import sampling_settings
from batchrun.harness.tokens import HarnessTokenizer
from batchrun.jobs import console
from batchrun.jobs.resume.model_identity import load_config_for
from batchrun.runtime.engines import spec_of
from batchrun.runtime.models.config import read_config
from batchrun.runtime.prompts.tokenizer_files import transformers_tokenizer
from batchrun.version import __version__

_DEFAULT_NEW_TOKENS = 256  # This is the harness's limit for a task that sets none.
_SEED_MASK = (1 << 63) - 1

TokenRequest = tuple[Any, list[int], list[int]]  # The harness's own key, a context and its continuation.


@register_model("batchrun")
class BatchrunLM(TemplateLM):
    """Takes the arguments of the harness's `hf` back end, and gives the model the same tokens."""

    def __init__(self, **model_args: Any) -> None:
        super().__init__()
        self._job, prompting = read_arguments(model_args)
        self._checkpoint = load_config_for(self._job, folder=None).checkpoint
        engine = spec_of(self._job.engine)
        config = read_config(self._checkpoint, engine.runs_own_networks)
        self.max_length: int = prompting.max_length or config.max_length - engine.tokens_after_scored
        self.tokenizer = transformers_tokenizer(self._checkpoint)
        self._tokens = HarnessTokenizer(self.tokenizer, prompting)
        self._seed = torch.initial_seed() & _SEED_MASK  # The harness has just set it from --seed.
        self._fingerprints: set[str] = set()

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self._tokens.prefix_token_id

    @property
    def tokenizer_name(self) -> str:
        return self._job.model.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self._tokens.encode(string, add_special_tokens)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self._tokens.chat_text(chat_history, add_generation_prompt)

    def get_model_info(self) -> dict[str, Any]:
        """Return what the harness's file of results is to say of the model."""
        return {
            "model_revision": self._job.revision or "main",
            "model_sha": self._checkpoint.commit or "",
            "batchrun_version": __version__,
            "batchrun_fingerprints": sorted(self._fingerprints),
        }

    def _loglikelihood_tokens(self, requests: list[TokenRequest], **_: Any) -> list[tuple[float, bool]]:
        records = []
        num_cut = 0
        for _key, context, continuation in requests:
            room = self.max_length + 1 - len(continuation)  # The last token is scored, but the model does not read it.
            if room < 1 or not continuation:
                raise Refusal(f"a continuation has {len(continuation):,} tokens, and needs 1 to {self.max_length:,}")
            num_cut += len(context) > room
            record = {"prompt_token_ids": context[-room:], "continuation_token_ids": continuation}
            records.append(record | {"kind": LOGLIKELIHOOD})
        self._report_cut(num_cut)
        rows = self._answer(records, ["loglikelihood", "is_greedy"])
        return [(row["loglikelihood"], row["is_greedy"]) for row in rows]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        """Return each text's log-likelihood, which is the sum over the harness's own windows."""
        windows: list[TokenRequest] = []
        window_counts = []
        for request in requests:
            (text,) = request.args
            overlapping = get_rolling_token_windows(
                self.tok_encode(text), self.prefix_token_id, max_seq_len=self.max_length, context_len=1
            )
            disjoint = map(make_disjoint_window, overlapping)
            own_windows = [(None, context, continuation) for context, continuation in disjoint]
            windows += own_windows
            window_counts.append(len(own_windows))
        totals = (total for total, _ in self._loglikelihood_tokens(windows))
        return [math.fsum(islice(totals, count)) for count in window_counts]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        model_kwargs = self._checkpoint.read_json("generation_config.json")
        records = []
        num_cut = 0
        for request in requests:
            context, generation_kwargs = request.args
            task_kwargs = dict(normalize_gen_kwargs(generation_kwargs, _DEFAULT_NEW_TOKENS))
            stop = handle_stop_sequences(task_kwargs.pop("until"), eos=self.tokenizer.eos_token)
            max_tokens = task_kwargs.pop("max_gen_toks")
            room = self.max_length - max_tokens
            if room < 1:
                problem = f"max_gen_toks is {max_tokens:,}, which leaves no room in the model's {self.max_length:,}"
                raise Refusal(f"{problem}; lower it with --gen_kwargs")
            token_ids = self.tok_encode(context) or [self.prefix_token_id]
            num_cut += len(token_ids) > room
            token_ids = token_ids[-room:]
            if "max_length" in task_kwargs:  # In transformers, this limit counts the prompt too.
                max_tokens = min(
                    max(task_kwargs.pop("max_length") - len(token_ids), 1), self.max_length - len(token_ids)
                )
            record = {"prompt_token_ids": token_ids, "max_tokens": max_tokens, "stop": list(filter(None, stop))}
            record |= sampling_settings(task_kwargs, model_kwargs)
            if "temperature" in record:
                record["seed"] = self._seed
            records.append(record)
        self._report_cut(num_cut)

        texts = [self._tokens.answer_text(row["token_ids"]) for row in self._answer(records, ["token_ids"])]
        pairs = zip(texts, records, strict=True)
        return [postprocess_generated_text(text, record["stop"], think_end_token=None) for text, record in pairs]

    def _answer(self, records: list[dict[str, Any]], columns: list[str]) -> list[dict[str, Any]]:
        rows = answer(self._job, records, [*columns, "fingerprint"])
        self._fingerprints.update(row["fingerprint"] for row in rows)
        return rows

    def _report_cut(self, num_cut: int) -> None:
        if num_cut:
            console.warn(
                f"{num_cut:,} requests lose their start to fit {self.max_length:,} tokens, as with the hf back end"
            )
