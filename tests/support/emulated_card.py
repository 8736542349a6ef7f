"""The emulator in the GPU's place, for an exported operator. Tensors stay on the CPU."""

import torch

from warpsmith.emulator.machine import Machine
from warpsmith.hardware import GPUS


class EmulatedCard:
    def __init__(self):
        self.launched, self.current_stream, self.graph = [], 0, 0

    def stream(self):
        return self.current_stream

    def capture(self):
        return self.graph

    def launch(self, bundle, tensors, scalars):
        machine, addresses = Machine(GPUS["gb300"], sources={}), {}
        for name, tensor in tensors.items():
            data = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
            addresses[name] = machine.add_buffer(name, data) + tensor.storage_offset() * tensor.itemsize
        machine.enqueue(bundle, scalars | addresses)
        assert not [str(each) for each in machine.run() if each.severity != "advisory"]
        self.launched.append((bundle, tensors))
