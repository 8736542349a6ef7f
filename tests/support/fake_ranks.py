"""The driver double as one rank under torchrun.

Each rank's launches wait until it synchronizes. Then all ranks meet, and each emulates all of them on a snapshot of
everyone's memory, and keeps its own. Allocation i of rank r is the emulator's buffer i * ranks + r.
"""

import os
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver
from fake_cuda import Failure, FakeDriver

from warpsmith.emulator.machine import Machine, buffer_address
from warpsmith.hardware import GPUS


class FakeRank(FakeDriver):
    def __init__(self, patch):
        import torch.distributed._symmetric_memory as symmetric

        super().__init__()
        self.rank, self.ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.queue, self.multicasts = [], {}
        patch(symmetric, "empty", lambda size, **_: size)
        patch(symmetric, "rendezvous", self.rendezvous)

    def cuMemAlloc(self, size):
        first = len(self.memory)
        self.memory += [np.full(size, 0xAB, np.uint8) for _ in range(self.ranks)]
        return driver.CUdeviceptr(buffer_address(first + self.rank))

    def rendezvous(self, size, group):
        first = len(self.memory)
        self.cuMemAlloc(size)
        self.cuMemAlloc(0)  # the place of its multicast address
        peers = [buffer_address(first + rank) for rank in range(self.ranks)]
        self.multicasts[first + self.ranks] = peers, size
        return SimpleNamespace(buffer_ptrs=peers, multicast_ptr=buffer_address(first + self.ranks))

    def execute(self, bundles):
        self.queue += bundles

    def cuStreamSynchronize(self, stream):
        import torch.distributed as dist

        if not self.queue:
            return
        everyones, machine = [None] * self.ranks, Machine(GPUS["gb300"], self.ranks, sources={})
        dist.all_gather_object(everyones, (self.queue, self.memory))
        for index in range(len(self.memory)):
            self.memory[index] = everyones[index % self.ranks][1][index]
            if index in self.multicasts:
                machine.add_multicast("", *self.multicasts[index])
            else:
                machine.add_buffer("", self.memory[index])
        for rank, (queue, _) in enumerate(everyones):
            for bundle in queue:
                machine.enqueue(bundle, {}, rank)
        self.now_us += 2 * len(self.queue) * (1 + self.rank)
        self.queue = []
        if any(f.severity != "advisory" for f in machine.run()) or (self.fault == "illegal" and self.rank):
            raise Failure(driver.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS)

    def cuEventRecord(self, event, stream):
        self.cuStreamSynchronize(stream)
        super().cuEventRecord(event, stream)
