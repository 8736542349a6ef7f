"""The whole MoE layer at one or two rows: a front that polls its input, experts in clusters, and a polling tail."""

from unittest import mock

import torch
from support import BETA, DEVICE, HIDDEN, LINEAR_BETA, Ranks, case, empty, main, near, normal, upstream, zeros
from support.moe import Experts, Layer


@case("moe_small_batch_tp16", 16, 2)
@case("moe_small_batch_tp8", 8, 1)
def chain(tp: int, rows: int) -> None:
    module, designated = upstream("cutedsl.moe.small_batch.chain"), None
    if tp == 16:  # the ranks' GPUs are alike, so one is probed for all
        module.initialize_designated(
            designated := zeros(torch.cuda.get_device_properties(0).multi_processor_count + 16)
        )
    ranks, moe, experts, x, chains = Ranks(tp), Layer(tp, few=True), Experts(tp), normal(rows, HIDDEN), []
    for rank in ranks:
        with mock.patch.object(module, "initialize_designated", lambda table: table.copy_(designated)):
            box = module.SmallBatchBox(None, DEVICE, tp, rank)
        box.batches = (rows,)
        box.xmoe[0, 0, :rows] = x.cuda()  # as the output projection's 28 warps for each row leave it
        box.epoch[0] = 28 * rows
        tail = moe.tail(rank, rows)
        chains.append(module.SmallBatchChain(box, moe.module, experts.engine, tail, 0, BETA, LINEAR_BETA, None))
    for rank in ranks:
        chains[rank].run(empty(rows, HIDDEN), lambda out: out)
    expected = moe.output(x, moe.routed(x, experts))
    for each in chains:
        near("the output", each.tail_box.out.buffer[0, :rows], expected, 0.01)


if __name__ == "__main__":
    main()
