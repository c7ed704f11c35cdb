"""Converts a log-likelihood, in nats, into the measures by which texts of different lengths are compared."""

import math
import sys

_LARGEST_EXPONENT = math.log(sys.float_info.max)


def perplexity_of(loglikelihood: float, num_tokens: int) -> float:
    """Return the perplexity per token. It is capped at the largest float, since JSON has no infinity."""
    return math.exp(min(-loglikelihood / num_tokens, _LARGEST_EXPONENT))


def bits_per_byte_of(loglikelihood: float, num_bytes: int) -> float:
    """Return the bits that the model needs for each byte of UTF-8. Unlike perplexity, it suits any two tokenizers."""
    return -loglikelihood / (num_bytes * math.log(2))
