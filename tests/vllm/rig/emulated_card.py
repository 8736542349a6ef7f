"""The plugin's Card, with warpsmith's emulator for a GPU. Its clock is scripted.

RIG_SLOW is a JSON list of [rank, buffer name, rows]: there, the kernel with that buffer loses on time.
"""

import json
import os
import sys
from pathlib import Path

import torch
from vllm.distributed import get_tensor_model_parallel_rank


def _emulator():
    """From the checkout, with the core that was built in its own environment."""
    sys.path.append(str(Path(__file__).parents[3]))
    import warpsmith.emulator

    warpsmith.emulator.__path__.append(os.environ["RIG_CORE"])
    from warpsmith.emulator.machine import Machine
    from warpsmith.hardware import GPUS

    sys.path.pop()
    return lambda: Machine(GPUS["gb300"], sources={})


class EmulatedCard:
    arch = staticmethod(lambda: "sm_103a")

    def __init__(self):
        self._machine, self._loaded, self._seen = _emulator(), set(), set()

    def load(self, bundle):
        self._loaded.add(bundle.cubin)

    def launch(self, bundle, tensors, scalars):
        assert bundle.cubin in self._loaded
        machine, bases, symbols = self._machine(), {}, dict(scalars)
        for name, tensor in tensors.items():
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in bases:
                bases[storage.data_ptr()] = machine.add_buffer(
                    name, torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
                )
            symbols[name] = bases[storage.data_ptr()] + tensor.data_ptr() - storage.data_ptr()
            self._seen.add((get_tensor_model_parallel_rank(), name, len(tensors["out"])))
        machine.enqueue(bundle, symbols)
        findings = machine.run()
        assert not findings, findings[0]

    def capture(self, work):
        self._seen = set()
        work()
        slow = any(tuple(each) in self._seen for each in json.loads(os.environ.get("RIG_SLOW", "[]")))

        def replay():
            return work()

        replay.us = 12 if slow else 8 if self._seen else 10
        return replay

    def time_us(self, replay):
        return replay.us

    def release(self):
        """There is no device memory."""
