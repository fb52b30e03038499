"""Perplexity on natural text, through a server's log-probabilities."""

import math
from pydoc_data.topics import topics

from lockstep.bench.client import Client

TEXTS = 8


def perplexity(client: Client) -> tuple[float, int]:
    """Return the perplexity, and the number of tokens that it is over."""
    # Python's language reference is natural text that every installation has.
    texts = sorted(set(topics.values()), key=len, reverse=True)[:TEXTS]
    logprobs = [logprob for text in texts for logprob in client.logprobs(text)]
    return math.exp(-sum(logprobs) / len(logprobs)), len(logprobs)
