"""The plugin's Card, with warpsmith's emulator for a GPU. Its clock is scripted.

RIG_SLOW is a JSON list of [rank, buffer name, rows]: there, the kernel with that buffer loses on time.
For a launch with mailboxes, each process fetches the others' memory, runs all the ranks, and keeps its own part.
"""

import json
import os

import torch
from vllm.distributed import get_tp_group

from rig import checkout
from rig.models import LIVE_EXPERTS

WINDOW = 1 << 44  # between the made-up addresses of the symmetric memory: multicast first, then each rank's


def _bytes_around(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _on_every_rank(tensor, ranks):
    """The storage that it lies in. This rank's is the real one."""
    own, group = _bytes_around(tensor), get_tp_group()
    copies = [own if ranks == 1 or rank == group.rank_in_group else torch.empty_like(own) for rank in range(ranks)]
    for rank, copy in enumerate(copies * (ranks > 1)):
        for part in copy.view(896, -1)[LIVE_EXPERTS] if tensor.dtype == torch.uint8 and len(own) > 1 << 24 else [copy]:
            torch.distributed.broadcast(part, group.ranks[rank], group=group.cpu_group)
    return copies


class EmulatedCard:
    arch = staticmethod(lambda: "sm_103a")
    product = staticmethod(lambda: ("Emulated GPU", int(os.environ.get("RIG_SMS", 152))))

    def __init__(self):
        self._loaded, self._seen, self._symmetric = set(), set(), None

    def load(self, bundle):
        self._loaded.add(bundle.cubin)

    def symmetric(self, words, _group):
        self._symmetric = torch.zeros(words, dtype=torch.int32)
        return self._symmetric, [(2 + rank) * WINDOW for rank in range(get_tp_group().world_size)], WINDOW

    def launch(self, bundle, tensors, scalars):
        assert bundle.cubin in self._loaded
        group = get_tp_group()
        ranks = group.world_size if "rank" in scalars else 1
        machine, bases = checkout.machine(ranks), {}

        def place(name, tensor):
            if (key := tensor.untyped_storage().data_ptr()) not in bases:
                bases[key] = [machine.add_buffer(name, copy.numpy()) for copy in _on_every_rank(tensor, ranks)]
            return bases[key]

        offsets = {name: tensor.data_ptr() - tensor.untyped_storage().data_ptr() for name, tensor in tensors.items()}
        everyones, windows = [(scalars, offsets)] * ranks, []
        if ranks > 1:
            torch.distributed.all_gather_object(everyones, (scalars, offsets), group=group.cpu_group)
            members = place("mailboxes", self._symmetric)
            windows = [machine.add_multicast("mailboxes", members, self._symmetric.nbytes), *members]

        def real(address):
            return windows[address // WINDOW - 1] + address % WINDOW

        tables = {name: torch.tensor([*map(real, each.tolist())]) for name, each in tensors.items() if "_peers" in name}
        placed = {name: place(name, tables.get(name, tensor)) for name, tensor in tensors.items()}
        for rank, (numbers, own) in enumerate(everyones):
            symbols = {name: real(value) if "_multicast" in name else value for name, value in numbers.items()}
            machine.enqueue(bundle, symbols | {name: placed[name][rank] + own[name] for name in tensors}, rank)
        findings = machine.run()
        assert not findings, findings[0]
        self._seen |= {(group.rank_in_group, name, len(tensors.get("out", ()))) for name in tensors}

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
