"""What the tensor-parallel ranks share: facts on the host, and our kernels' mailboxes on the GPUs."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from vllm.distributed import get_tp_group

from warpsmith.export.runtime.card import Card
from warpsmith.export.runtime.deployment import MAX_ROWS

Value = TypeVar("Value")
SENTINEL = -0x80000000


def everyones(value: Value) -> list[Value]:
    """By rank. No rank returns before all have called it."""
    group = get_tp_group()
    values: list[Any] = [value] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(values, value, group=group.cpu_group)
    return values


class Mailboxes:
    """Two of each mailbox of the contracts. They share one allocation, as a rack has few multicast objects."""

    def __init__(self, card: Card, row_words: Mapping[str, int], turns: int = 2) -> None:
        """`row_words` has, by mailbox, its 32-bit words for each row.

        One turn is enough if some other exchange between all the ranks always lies between two uses.
        """
        group = get_tp_group()
        self.rank, self._turns = group.rank_in_group, turns
        memory, peers, multicast = card.symmetric(turns * MAX_ROWS * sum(row_words.values()), group.device_group)
        memory.fill_(SENTINEL)
        card.release()  # it waits for the fill, which must end on every rank before any of them sends
        self.usable = all(everyones(bool(multicast)))
        self._mailboxes: dict[tuple[str, int], tuple[torch.Tensor, torch.Tensor, int]] = {}
        first = 0
        for name, turn in ((name, turn) for name in row_words for turn in range(turns)):
            own = memory[first : first + MAX_ROWS * row_words[name]]
            table = torch.tensor([peer + 4 * first for peer in peers], device=memory.device)
            self._mailboxes[name, turn] = own, table, multicast + 4 * first
            first += len(own)

    def arguments(self, turn: int, *names: str) -> tuple[dict[str, torch.Tensor], dict[str, int]]:
        """A step's last layer and the next one's first may have the same turn. The exchanges of the MoE or the MLP
        between them have then shown that every rank is done with it."""
        tensors, scalars = {}, {"rank": self.rank}
        for name in names:
            mailbox = self._mailboxes[name, turn % self._turns]
            tensors[name], tensors[f"{name}_peers"], scalars[f"{name}_multicast"] = mailbox
        return tensors, scalars
