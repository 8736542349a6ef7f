"""Which requests were really warm. A repeated prompt need not be: a cache block can hold over 1,000 tokens."""

from collections.abc import Sequence

from warpsmith.serving.ab.results import Request

WARM_SHARE = 0.5  # of a prompt, that the cache must have had


def settle_warmth(requests: Sequence[Request], hit_tokens: float | None) -> None:
    """One that was not what it was meant to be, or is not known to be, is then neither warm nor cold.

    `hit_tokens` is the server's count for them all. It stands in where a reply has no count of its own.
    """
    meant = sum(request.input_tokens for request in requests if request.warm)
    all_hit = hit_tokens is not None and hit_tokens >= WARM_SHARE * meant
    for request in requests:
        if request.cached_tokens is None:
            hit = bool(request.warm) and all_hit
        else:
            hit = request.cached_tokens >= WARM_SHARE * request.input_tokens
        request.warm = hit if hit == request.warm else None
