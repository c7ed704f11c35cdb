"""Counts the tokens that a job would process. It loads the model's tokenizer, but not its weights."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

from batchrun.core.errors import RowError
from batchrun.core.request_batch import RequestBatch, RequestRow
from batchrun.core.requests import Query
from batchrun.jobs.job import Job
from batchrun.jobs.render import renderer_for, stored_strategies
from batchrun.jobs.workers.batching import WorkQueue
from batchrun.jobs.workers.protocol import WorkBatch
from batchrun.manifests.index import ManifestIndex
from batchrun.manifests.scanning import OnBad
from batchrun.runtime.engines import spec_of
from batchrun.runtime.kinds import render
from batchrun.runtime.prompts.marks import marked_ids
from batchrun.runtime.prompts.renderer import Prompt
from batchrun.runtime.sampling.constraints import Constraints
from batchrun.runtime.scheduling.tree import common_prefix_length


@dataclass
class _Cost:
    prompt_tokens: int = 0
    computed_tokens: int = 0  # The prompt tokens that are left once shared prefixes are reused from the KV cache.
    max_generated_tokens: int = 0
    longest_prompt: int = 0  # The length is in tokens.


def token_cost(job: Job, index: ManifestIndex, on_bad: OnBad) -> dict[str, int]:
    """Return the job's token counts, and call `on_bad` for each request that the model cannot accept.

    The requests are batched as they would be for a single worker, so the same shared prefixes are found as in a run.
    """
    engine = spec_of(job.engine)
    renderer = renderer_for(job)
    constraints = Constraints(renderer)
    strategies = stored_strategies(job, index)
    is_valid = ~index.entries["is_bad"]
    # The requests in the queue are kept by their positions in the index, so that a bad one can be passed to `on_bad`.
    waiting: dict[int, RequestRow] = {}

    def work() -> Iterator[WorkBatch]:
        for positions, requests in index.request_batches(is_valid):
            numbers = positions.tolist()
            waiting.update(zip(numbers, requests.rows(), strict=True))
            batch = WorkBatch.of_requests(numbers, requests)
            yield strategies.applied_to_batch(batch) if strategies else batch

    def prompts_of(query: Query) -> list[Prompt]:
        """Return the query's prompts, once for each sample, or raise the RowError that a run would store."""
        refusal = engine.refusal_of(query)
        if refusal:
            raise refusal
        prompts = render(renderer, query) * query.settings.n
        constraints.try_out(query.settings)  # This raises if the query's regex or JSON schema cannot be used.
        return prompts

    cost = _Cost()
    previous_ids: list[int] = []
    queue = WorkQueue(work(), int(is_valid.sum()), num_workers=1)
    for batch in iter(queue.take, None):
        # `marked_ids` tags image tokens with the image's serial number. An image keeps that number only while some
        # prompt refers to it, so all of the batch's prompts are kept alive until they have been compared.
        batch_prompts: list[Prompt] = []
        for number, _, query in batch.submissions():
            row = waiting.pop(number)
            try:
                prompts = prompts_of(query)
            except RowError as error:
                on_bad(RequestBatch.of_rows([row]).request(0), error)
                continue
            batch_prompts += prompts
            if query.writes:  # The model generates tokens for it: an answer, or reasoning before a decision.
                cost.max_generated_tokens += prompts[0].max_tokens * len(prompts)
        # In sorted order, a prompt shares its longest prefix with the one before it.
        for token_ids in sorted(marked_ids(prompt, adapted_from=None) for prompt in batch_prompts):
            cost.prompt_tokens += len(token_ids)
            # A prompt's last token is always computed, for its logits.
            num_shared = common_prefix_length(previous_ids[:-1], token_ids[:-1])
            cost.computed_tokens += len(token_ids) - num_shared
            cost.longest_prompt = max(cost.longest_prompt, len(token_ids))
            previous_ids = token_ids
    return asdict(cost)
