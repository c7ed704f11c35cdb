"""Embeds a question's gold rows, which are those whose correct answer is known, for the probes that read embeddings."""

import numpy as np

from batchrun.checkpoints.digests import model_digest
from batchrun.checkpoints.encoder import EncoderCheckpoint, find_embedding_model
from batchrun.checkpoints.head_file import ProbeEncoder
from batchrun.core.errors import Refusal
from batchrun.core.kinds import EMBEDDING
from batchrun.core.requests import Answer, Query
from batchrun.core.settings.table import Settings
from batchrun.jobs import console
from batchrun.jobs.command_line import default_encoder
from batchrun.jobs.job import Job
from batchrun.jobs.session import answer_queries, devices_of_first_worker
from batchrun.runtime.encoders.loading import load_encoder
from batchrun.training.tune.gold_rows import GoldRows
from batchrun.training.tune.probes import Embeddings, can_cross_validate

NO_ENCODER = "none"  # The value of --encoder that tries none.


def find_encoder(name: str | None) -> EncoderCheckpoint | None:
    """Return the encoder that --encoder names, or the default one. Return None if there is none to try."""
    if name == NO_ENCODER:
        return None
    if name is not None:
        return find_embedding_model(name)
    try:
        return find_embedding_model(default_encoder())
    except Refusal as error:  # A machine without a network can still tune with its own model.
        console.warn(f"no encoder is tried, since {error}; give --encoder with a folder")
        return None


def suits_an_encoder(rows: GoldRows) -> bool:
    """Return whether the rows are texts that each have one of the same options."""
    are_texts = not any(query.images for query in rows.queries)
    has_enough_rows = can_cross_validate(rows, list(range(len(rows))))
    return rows.has_fixed_options and not rows.is_multi_label and are_texts and has_enough_rows


def embed_gold_rows(job: Job, checkpoint: EncoderCheckpoint, questions: list[GoldRows]) -> dict[str, Embeddings]:
    """Return the embeddings by question id. A question is left out if the encoder fails on any of its texts."""
    texts_by_question = {}
    for rows in questions:
        options = [option.replace("_", " ") for option in rows.queries[0].described_options]
        texts_by_question[rows.question_id] = [query.main_text for query in rows.queries] + options
    texts = list(dict.fromkeys(text for of_question in texts_by_question.values() for text in of_question))
    console.say(f"embedding {len(texts):,} texts with {checkpoint.name}")
    engine = load_encoder(checkpoint, devices_of_first_worker(job)[0])
    queries = [Query(Settings(long="chunks"), document=text, named_kind=EMBEDDING) for text in texts]
    outcome_of = dict(zip(texts, answer_queries(engine, queries), strict=True))

    # A tuned task may be run from another working directory.
    name = checkpoint.name if checkpoint.commit else str(checkpoint.folder)
    encoder = ProbeEncoder(name, checkpoint.commit, model_digest(checkpoint))
    embeddings = {}
    for rows in questions:
        outcomes = [outcome_of[text] for text in texts_by_question[rows.question_id]]
        vectors = np.array([outcome.embedding for outcome in outcomes if isinstance(outcome, Answer)])
        if len(vectors) == len(outcomes):
            embeddings[rows.question_id] = Embeddings(encoder, vectors[: len(rows)], vectors[len(rows) :])
        else:
            console.warn(f"no encoder is tried for '{rows.question_id}', since it cannot read every gold row")
    return embeddings
