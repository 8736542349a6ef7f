"""The parts of warpsmith that the rig borrows from the checkout. The wheel under test cannot see them."""

import contextlib
import os
import sys
from pathlib import Path


@contextlib.contextmanager
def _importable():
    sys.path.append(str(Path(__file__).parents[3]))
    yield
    sys.path.pop()


def machine(ranks):
    """With the core that was built in warpsmith's own environment."""
    with _importable():
        import warpsmith.emulator

        warpsmith.emulator.__path__.append(os.environ["RIG_CORE"])
        from warpsmith.emulator.machine import Machine
        from warpsmith.hardware import GPUS
    return Machine(GPUS["gb300"], ranks, sources={})


def experts_contract():
    """tests/upstream holds its layout and its maths against vLLM's kernel."""
    with _importable():
        from warpsmith.models.kimi_k3.targets.moe_experts import contract
    return contract
