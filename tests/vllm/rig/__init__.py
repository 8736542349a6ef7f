"""Runs real vLLM with no GPU. With this folder's parent on the path, vLLM finds it as a plugin."""

import importlib.util
import os


def platform():
    return "rig.cpu_platform.Platform"


def register():
    from rig import stand_ins  # noqa: F401

    if importlib.util.find_spec("warpsmith_vllm") and not os.environ.get("RIG_REAL_CARD"):
        from warpsmith_vllm.export.runtime import card, selfcheck

        from rig.emulated_card import EmulatedCard

        card.Card = EmulatedCard
        if os.environ.get("RIG_UNCHECKED"):
            selfcheck.MAX_NORM_ERROR = selfcheck.MAX_ELEMENT_ERROR = 1e6
