"""The plugin's Card, with warpsmith's emulator for a GPU. Its clock is scripted.

RIG_SLOW is a JSON list of [rank, buffer name, rows]: there, the kernel with that buffer loses on time.
For a launch with mailboxes, the first rank fetches the others' memory, runs all the ranks, and hands it back.
"""

import json
import os

import torch
from vllm.distributed import get_tp_group

from rig import checkout
from rig.models import LIVE_EXPERTS

WINDOW = 1 << 44  # between the made-up addresses of the symmetric memory: multicast first, then each rank's
ALLOCATION = 1 << 36  # between those of two allocations


def _bytes_around(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _exchange(storages, from_first):
    """Between the first rank, which has a copy of each storage for every rank, and the others, which have their own."""
    group = get_tp_group()
    move = torch.distributed.send if from_first == group.is_first_rank else torch.distributed.recv
    for tensor, copies in storages:
        peers = enumerate(copies[1:], 1) if group.is_first_rank else [(0, copies[group.rank_in_group])]
        is_experts = tensor.dtype == torch.uint8 and len(copies[0]) > 1 << 24
        for peer, copy in peers:
            for part in copy.view(896, -1)[LIVE_EXPERTS] if is_experts else [copy]:
                move(part, group.ranks[peer], group=group.cpu_group)


class EmulatedCard:
    arch = staticmethod(lambda: "sm_103a")
    product = staticmethod(lambda: ("Emulated GPU", int(os.environ.get("RIG_SMS", 152))))

    def __init__(self):
        self._loaded, self._seen, self._symmetric = set(), set(), []

    def load(self, bundle):
        self._loaded.add(bundle.cubin)

    def symmetric(self, words, _group):
        first = WINDOW + len(self._symmetric) * ALLOCATION
        self._symmetric.append(own := torch.zeros(words, dtype=torch.int32))
        return own, [first + (1 + rank) * WINDOW for rank in range(get_tp_group().world_size)], first

    def launch(self, bundle, tensors, scalars):
        assert bundle.cubin in self._loaded
        group = get_tp_group()
        ranks = group.world_size if "rank" in scalars else 1
        machine, bases, storages = checkout.machine(ranks), {}, []

        def place(name, tensor):
            if (key := tensor.untyped_storage().data_ptr()) not in bases:
                own = _bytes_around(tensor)
                copies = [own] * ranks if group.rank_in_group else [own, *map(torch.empty_like, [own] * (ranks - 1))]
                storages.append((tensor, copies))
                bases[key] = [machine.add_buffer(name, copy.numpy()) for copy in copies]
            return bases[key]

        offsets = {name: tensor.data_ptr() - tensor.untyped_storage().data_ptr() for name, tensor in tensors.items()}
        everyones, windows = [(scalars, offsets)] * ranks, []
        if ranks > 1:
            torch.distributed.all_gather_object(everyones, (scalars, offsets), group=group.cpu_group)
            [used] = {value % WINDOW // ALLOCATION for name, value in scalars.items() if "_multicast" in name}
            members = place("mailboxes", self._symmetric[used])
            windows = [machine.add_multicast("mailboxes", members, self._symmetric[used].nbytes), *members]

        def real(address):
            return windows[address // WINDOW - 1] + address % ALLOCATION

        tables = {name: torch.tensor([*map(real, each.tolist())]) for name, each in tensors.items() if "_peers" in name}
        placed = {name: place(name, tables.get(name, tensor)) for name, tensor in tensors.items()}
        shared = storages if ranks > 1 else []
        _exchange(shared, from_first=False)
        if ranks == 1 or group.is_first_rank:
            for rank, (numbers, own) in enumerate(everyones):
                symbols = {name: real(value) if "_multicast" in name else value for name, value in numbers.items()}
                machine.enqueue(bundle, symbols | {name: placed[name][rank] + own[name] for name in tensors}, rank)
            findings = machine.run()
            assert not findings, findings[0]
        _exchange(shared, from_first=True)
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
