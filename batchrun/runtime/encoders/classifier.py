"""Gives the scores of a classifier as a decision among its labels.

A reranker or a reward model is a classifier with a single score. Its decision is between yes and no, by the score's
sigmoid.
"""

from typing import Any

import numpy as np
import torch

from batchrun.checkpoints.encoder import EncoderCheckpoint
from batchrun.core.errors import ErrorCode, RowError, one_line
from batchrun.core.requests import Query
from batchrun.core.verdicts import softmax
from batchrun.runtime.encoders.encoder import Encoder, Piece, holds_special_token, special_token_error, too_long
from batchrun.runtime.kinds.kind import Columns

_YES_AND_NO = ["yes", "no"]


class Classifier(Encoder):
    """Answers requests of the kind `classifier`."""

    def __init__(
        self, checkpoint: EncoderCheckpoint, device: torch.device, dtype: torch.dtype, max_length: int | None = None
    ) -> None:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        self._tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
        self._tokenizer.truncation_side = "right"
        model, loading = AutoModelForSequenceClassification.from_pretrained(
            checkpoint.folder, dtype=dtype, trust_remote_code=False, use_safetensors=True, output_loading_info=True
        )
        if loading["missing_keys"]:  # transformers would fill them with random numbers.
            raise checkpoint.refusal(f"its weights lack {min(loading['missing_keys'])}")
        self.model = model.to(device).eval()
        self._device = device
        config = model.config
        self.num_layers = config.get_text_config().num_hidden_layers
        self._labels = [config.id2label[index] for index in range(config.num_labels)]
        self._is_multi_label = config.problem_type == "multi_label_classification" and len(self._labels) > 1
        if config.problem_type == "regression" and len(self._labels) > 1:
            raise checkpoint.refusal("it gives several numbers that are no probabilities, which make no decision")
        limits = [self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", None), max_length]
        self._max_length = min(limit for limit in limits if limit)
        # A decoder finds its last token by the padding token. If the config names none, a batch must need no padding.
        self._can_pad = config.pad_token_id is not None and config.pad_token_id == self._tokenizer.pad_token_id

    def pieces(self, query: Query) -> list[Piece]:
        self._label_order(query)  # This raises if the query's choices are not the model's labels.
        if query.settings.long == "chunks":
            raise RowError(ErrorCode.UNSUPPORTED, "long", "a classifier reads no chunks; give --long head")
        limit = min(self._max_length, query.settings.chunk_tokens or self._max_length)
        if query.messages or (query.question and self._tokenizer.chat_template):
            inputs, end = self._chat_inputs(query, limit), len(query.document or "")
        else:
            inputs, end = self._text_inputs(query, limit)
        num_tokens = len(inputs["input_ids"])
        return [Piece(inputs, num_tokens, group=None if self._can_pad else object(), end=end)]

    def _chat_inputs(self, query: Query, limit: int) -> dict[str, Any]:
        """Tokenise a chat for a reward model. A question and a document are a prompt and the reply to it."""
        messages = query.messages or [
            {"role": "user", "content": query.question},
            {"role": "assistant", "content": query.document},
        ]
        if not self._tokenizer.chat_template:
            problem = "the model has no chat template; give the prompt as 'question' and the reply as 'document'"
            raise RowError(ErrorCode.TEMPLATE_FAILED, "messages", problem)
        if any(holds_special_token(message["content"], self._tokenizer) for message in messages):
            raise special_token_error(query)
        try:
            inputs = self._tokenizer.apply_chat_template(messages, return_dict=True)
        except Exception as error:  # A template can raise anything.
            problem = f"the model's chat template refused it ({one_line(error)}); change the messages"
            raise RowError(ErrorCode.TEMPLATE_FAILED, query.input_field, problem) from error
        if len(inputs["input_ids"]) > limit:
            raise too_long(query, len(inputs["input_ids"]), limit, "shorten it")
        return dict(inputs)

    def _text_inputs(self, query: Query, limit: int) -> tuple[dict[str, Any], int]:
        """Tokenise a text or a pair. Also return how many of the document's characters fit."""
        document = query.document or ""
        # A model of entailment was trained on the premise first. A reranker was trained on the query first.
        judges_entailment = any("entail" in label.lower() for label in self._labels)
        if judges_entailment and query.question is None:
            problem = "the model says whether the document entails a statement; add that as 'question'"
            raise RowError(ErrorCode.MISSING_FIELD, "question", problem)
        texts = [document]
        document_index = 0
        if query.question is not None:
            document_index = 0 if judges_entailment else 1
            texts = [document, query.question] if judges_entailment else [query.question, document]

        inputs = self._tokenizer(*texts, split_special_tokens=True, verbose=False)
        num_tokens = len(inputs["input_ids"])
        if num_tokens <= limit:
            return dict(inputs), len(document)
        if query.settings.long == "error":
            raise too_long(query, num_tokens, limit, "--long head reads the document's start")
        if num_tokens - inputs.sequence_ids().count(document_index) >= limit:
            raise too_long(query, num_tokens, limit, "shorten the question")
        truncation = ("only_first", "only_second")[document_index]
        inputs = self._tokenizer(
            *texts, split_special_tokens=True, truncation=truncation, max_length=limit, return_offsets_mapping=True
        )
        spans = zip(inputs.sequence_ids(), inputs.pop("offset_mapping"), strict=True)
        return dict(inputs), max(end for index, (_, end) in spans if index == document_index)

    def _label_order(self, query: Query) -> list[int]:
        """Return the index of the model's output for each of the query's choices, or raise RowError."""
        is_single_score = len(self._labels) == 1
        num_options = 2 if is_single_score else len(self._labels)
        choices = [choice.casefold() for choice in query.choices or ()]
        labels = [label.casefold() for label in (_YES_AND_NO if is_single_score else self._labels)]
        if sorted(choices) == sorted(labels):
            return [labels.index(choice) for choice in choices]
        # transformers calls labels LABEL_0 and so on if the model's makers did not name them.
        are_unnamed = is_single_score or labels == [f"label_{index}" for index in range(num_options)]
        if not choices or (are_unnamed and len(choices) == num_options):
            return list(range(num_options))
        problem = f"the model's labels are {', '.join(labels)}; give those, or remove the choices"
        raise RowError(ErrorCode.BAD_FIELD, "choices", problem)

    def run(self, pieces: list[Piece]) -> np.ndarray:
        inputs = [piece.content for piece in pieces]
        batch = self._tokenizer.pad(inputs, padding=len(inputs) > 1, padding_side="right", return_tensors="pt")
        return self.model(**batch.to(self._device)).logits.float().cpu().numpy()

    def columns(self, query: Query, pieces: list[Piece], outputs: np.ndarray) -> Columns:
        (model_logits,) = outputs.tolist()
        columns: Columns = {"calibrated": False, "projection": "classifier"}
        choices = query.choices or self._labels
        if len(model_logits) == 1:
            columns["score"] = model_logits[0]
            model_logits = [model_logits[0], 0.0]  # The softmax of these is the score's sigmoid.
            choices = query.choices or _YES_AND_NO
        logits = [model_logits[index] for index in self._label_order(query)]
        columns |= {"choices": choices, "logits": logits}
        if query.settings.long != "error" and query.document is not None:
            columns |= {"read_characters": pieces[0].end, "document_characters": len(query.document)}

        if self._is_multi_label:
            probabilities = [softmax([logit, 0.0])[0] for logit in logits]
            labels = [choice for choice, logit in zip(choices, logits, strict=True) if logit > 0]
            return columns | {"type": "multi_label", "probabilities": probabilities, "labels": labels}
        best = int(np.argmax(logits))
        return columns | {"probabilities": softmax(logits), "choice": choices[best], "choice_index": best}
