"""The releases of vLLM that the plugin and upstream's baselines are tested with. Both use its private modules."""

TESTED = ("0.35.0", "0.36.0")
NAMED = " or ".join(TESTED)
REQUIREMENT = f"vllm>={TESTED[0]},<={TESTED[-1]}"
"""A requirement cannot list versions. vLLM has published no other in this range, and `is_tested` would refuse one."""


def is_tested(version: str) -> bool:
    """In any build of it, such as 0.36.0+cu129."""
    return version.partition("+")[0] in TESTED
