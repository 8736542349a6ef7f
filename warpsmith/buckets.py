"""Row counts that share one tuned configuration."""

DECODE_BUCKETS = {"1": range(1, 2), "2-8": range(2, 9), "9-32": range(9, 33), "33-64": range(33, 65)}
BUCKETS = DECODE_BUCKETS | {f"{4**n + 1}-{4 ** (n + 1)}": range(4**n + 1, 4 ** (n + 1) + 1) for n in range(3, 15)}


def bucket_of(rows: int) -> str:
    return next((name for name, counts in BUCKETS.items() if rows < counts.stop), list(BUCKETS)[-1])


def within_bucket(counts: range, bucket: str) -> range:
    """Those of `counts` that the bucket holds."""
    first, end = (len(range(counts.start, limit, counts.step)) for limit in (BUCKETS[bucket][0], BUCKETS[bucket].stop))
    return counts[first:end]
