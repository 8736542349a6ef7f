"""The KDA cores for wide steps, and RecoverSSM: verifying without a write of the state, and committing afterwards."""

from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any
from unittest import mock

import cutlass.utils
import torch
from support import (
    BF16,
    F32,
    I32,
    I64,
    case,
    close,
    empty,
    equal,
    ints,
    layer,
    linear,
    main,
    normal,
    rms_norm,
    stand_in,
    upstream,
    weight,
)
from torch import Tensor
from torch.nn.functional import normalize, silu

HEADS, LOWER_BOUND, EPSILON = 2, -5.0, 1e-6
WIDTH = 128 * HEADS
FIRST_SLOTS = [9, 1, 0, 13, 5]
"""By request; 0 is padding. Each has the next few too."""
RECORD_ROWS, PENDING = [3, 0, 4, 1, 2], [2, 3, 1, 0, 0]
"""By request, and by record row."""
REQUESTS, SLOTS = len(FIRST_SLOTS), 16


class Recurrence:
    """States are [head, value, key]. A record holds the corrections, and the keys beside the raw gates."""

    def __init__(self, tokens: int) -> None:
        self.a_log, self.dt_bias = normal(HEADS, scale=0.3, dtype=F32), normal(HEADS, 128, dtype=F32) - 3
        self.states = normal(SLOTS, HEADS, 128, 128, scale=0.2, dtype=F32)
        self.records = normal(REQUESTS, HEADS, tokens, 128, dtype=F32), normal(REQUESTS, HEADS, tokens, 256)

    def decayed(self, state: Tensor, gate: Tensor) -> Tensor:
        return state * (LOWER_BOUND * (self.a_log.exp()[:, None] * (gate + self.dt_bias)).sigmoid()).exp()[:, None]

    def step(self, state: Tensor, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor) -> tuple[Tensor, ...]:
        """The next state, the correction and the output."""
        state, q, k = self.decayed(state, gate), normalize(q.float(), dim=1), normalize(k.float(), dim=1)
        correction = beta.float().sigmoid()[:, None] * (v - (state * k[:, None]).sum(2))
        state = state + correction[..., None] * k[:, None]
        return state, correction, (state * q[:, None]).sum(2) / 128**0.5

    def replayed(self, slot: int, row: int, count: int) -> Tensor:
        state = self.states[slot]
        for token in range(count):
            k, gate = self.records[1][row, :, token].float().chunk(2, 1)
            state = self.decayed(state, gate) + self.records[0][row, :, token, :, None] * normalize(k, dim=1)[:, None]
        return state


def room_for_barriers() -> Any:
    """Two kernels ask for 12 barriers as `allocate(Uint64, 12)`, which gives one barrier, aligned to 12 bytes.

    The other 11 then lie past the end of the block's shared memory, and the emulator stops at the first.
    """
    allocator, original = cutlass.utils.SmemAllocator, cutlass.utils.SmemAllocator.allocate

    def allocate(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if arguments == (cutlass.Uint64, 12):
            return self.allocate_array(cutlass.Uint64, 12, byte_alignment=8)
        return original(self, *arguments, **keywords)

    return mock.patch.object(allocator, "allocate", allocate)


@case("kda_fused_specialized", lambda m: m.KdaFusedWS(HEADS, 3, 0, False, True, 5, 2), 3, "replay")
@case("kda_fused", lambda m: m.KdaFused(HEADS, 3, 0, False, 2), 3, "replay")
@case("kda_specialized_record", lambda m: m.KdaWS(HEADS, 3, True, 0, False, True, 5, 2), 3, "record")
@case("kda_specialized", lambda m: m.KdaWS(HEADS, 1, False, 0, False, True, 3, 2), 1, "store")
@case("kda_stream", lambda m: m.KdaStream(HEADS, 3, True, 0, False, True, 5, 3), 3, "record")
@case("kda_split_record", lambda m: m.KdaSplit(HEADS, REQUESTS, 0, False, (1, 8, 3, 4), 3, True), 3, "record")
@case("kda_wide", lambda m: m.KdaWide(HEADS, 3, False, 1, False, 2), 3, "store")
def core(kernel: Callable[[Any], Any], tokens: int, mode: str, repaired: bool = True) -> None:
    """Upstream picks most of these for hundreds of heads. Here they get ten, and few blocks, so that they loop."""
    module, model = upstream("cutedsl.kda.prepared"), Recurrence(tokens)
    taps, f_b, gain = normal(3 * WIDTH, 1, 4, scale=0.5, dtype=F32), weight(WIDTH, 128), normal(128)
    windows, projected = normal(SLOTS, 3 * WIDTH, tokens + 2), normal(REQUESTS, tokens, 4 * WIDTH + 144)
    records = [each.cuda() for each in model.records]
    attention = SimpleNamespace(
        conv1d=layer(taps, bias=None),
        f_b_proj=layer(f_b),
        o_norm=layer(gain, eps=EPSILON),
        A_log=model.a_log.cuda(),
        dt_bias=model.dt_bias.flatten().cuda(),
        gate_lower_bound=LOWER_BOUND,
        recoverssm_records=mode != "store" and SimpleNamespace(correction=records[0], key_gate=records[1]),
        recoverssm_backend="triton" if mode == "replay" else None,
    )
    caches, out = (windows.cuda(), model.states.cuda()), empty(REQUESTS * tokens, WIDTH)
    policies = {(REQUESTS, tokens) if tokens > 1 else REQUESTS: (projected.shape[2], 0)}
    module.executable.cache_clear()
    with (
        mock.patch.object(module, "core", return_value=kernel(module)),
        room_for_barriers() if repaired else nullcontext(),
    ):
        prepared = module.PreparedKda(attention, policies, True).prepare_caches(caches)
    slots = [[first and first + i for i in range(tokens if mode == "store" else 1)] for first in FIRST_SLOTS]
    accepted = [1 + request % len(slots[0]) for request in range(REQUESTS)]
    deferred = SimpleNamespace(record_rows=ints(RECORD_ROWS), pending=ints(PENDING), flush=lambda: None)
    step = {"slots": ints(slots), "accepted": ints(accepted), "q": tokens, "deferred": deferred}
    prepared.run(
        projected.flatten(0, 1).cuda(), out, caches=caches, **step if tokens > 1 else {"slots": ints(FIRST_SLOTS)}
    )

    states, expected = model.states.clone(), torch.zeros(REQUESTS, tokens, HEADS, 128)
    for request, first in enumerate(FIRST_SLOTS):
        if not first:
            continue
        row, offset = request, accepted[request] - 1
        state = model.states[first + offset]
        if mode == "replay":
            row = RECORD_ROWS[request]
            state = states[first] = model.replayed(first, row, PENDING[row])
            offset = max(PENDING[row] - 1, 0)
        x, output_gate, f_a, beta, _ = projected[request].split([3 * WIDTH, WIDTH, 128, HEADS, 16 - HEADS], 1)
        history = torch.cat([windows[first, :, offset : offset + 3], x.T], 1)
        windows[first] = history[:, 1:]
        mixed = silu((history.unfold(1, 4, 1) * taps).sum(2)).to(BF16).T.unflatten(1, (3, HEADS, 128))
        for token, gate in enumerate(linear(f_a, f_b).to(BF16).view(tokens, HEADS, 128)):
            q, k, v = mixed[token]
            state, correction, o = model.step(state, q, k, v, gate, beta[token])
            expected[request, token] = rms_norm(o.to(BF16), gain, EPSILON) * output_gate[token].float().sigmoid().view(
                HEADS, -1
            )
            if mode == "store":
                states[first + token] = state
            else:
                close("the corrections", records[0][row, :, token], correction)
                close("the keys and gates", records[1][row, :, token], torch.cat([k, gate], 1))
    close("the output", out, expected.view(-1, WIDTH), 0.02)
    close("the states", caches[1], states)
    equal("the windows", caches[0], windows)


@case("kda_specialized_as_shipped", reference=False)
def as_shipped() -> None:
    try:
        core(lambda m: m.KdaWS(HEADS, 1, False, 0, False, True, 3, 2), 1, "store", repaired=False)
    except RuntimeError as error:
        if "out-of-bounds" not in str(error):
            raise


@case("kda_commit")
def commit(tokens: int = 3) -> None:
    """The last request's first token also ends a block of the prefix cache, whose state goes to a slot of its own."""
    model, lengths = Recurrence(tokens), [3, 0, 2, 1, 2]
    states, context = model.states.cuda(), SimpleNamespace(spec_query_len=tokens, lower_bound=LOWER_BOUND)
    buffers = {"state": states, "correction_cache": model.records[0].cuda(), "kg_cache": model.records[1].cuda()}
    for name, tensor in buffers.items():
        setattr(context, f"{name}_base_addrs", ints([tensor.data_ptr()], I64))
        setattr(context, f"{name}_block_strides", ints([tensor.stride(0)], I64))
    context.checkpoints, context.A_log, context.dt_bias = [states], model.a_log[None].cuda(), model.dt_bias[None].cuda()
    context.commit_lens, context.final_state_indices = ints(lengths), ints(FIRST_SLOTS)
    context.boundary_state_indices, context.boundary_recovery_lens = ints([0, 0, 0, 0, 15]), ints([0, 0, 0, 0, 1])
    upstream("cutedsl.kda.commit").commit_f32(context, ints(FIRST_SLOTS), REQUESTS, True, ints(RECORD_ROWS))
    expected = model.states.clone()
    for slot, row, count in zip(FIRST_SLOTS, RECORD_ROWS, lengths, strict=True):
        expected[slot] = model.replayed(slot, row, count if slot else 0)
    expected[15] = model.replayed(FIRST_SLOTS[-1], RECORD_ROWS[-1], 1)
    close("the states", states, expected, 1e-4)


def recoverssm_kernels() -> Any:
    stand_in("vllm.model_executor.layers.mamba.mamba_utils")
    stand_in("vllm.models.kimi_k3.nvidia.recoverssm.kernels")
    return upstream("recoverssm.kernels")


@case("recoverssm_verify")
def verify(tokens: int = 2) -> None:
    model, rows = Recurrence(tokens), REQUESTS * tokens
    operands = [*normal(4, rows, HEADS, 128), normal(rows, HEADS)]
    records = SimpleNamespace(correction=model.records[0].cuda(), key_gate=model.records[1].cuda())
    out = recoverssm_kernels().kda_recoverssm_verify(
        *(each[None].cuda() for each in operands),
        *(model.a_log.cuda(), model.dt_bias.cuda(), LOWER_BOUND, model.states.cuda(), records),
        *(ints(range(0, rows + 1, tokens)), ints(FIRST_SLOTS), tokens),
        record_indices=ints(RECORD_ROWS),
    )
    for request, (slot, row) in enumerate(zip(FIRST_SLOTS, RECORD_ROWS, strict=True)):
        state = model.states[slot]
        for token in range(tokens):
            state, correction, o = model.step(state, *(each[request * tokens + token] for each in operands))
            close("the output", out[0, request * tokens + token], o * bool(slot))
            if slot:
                close("the corrections", records.correction[row, :, token], correction, 1e-4)


@case("recoverssm_plans")
def plans() -> None:
    """A deferred commit leaves its length pending, and a flush makes a plan of that again."""
    kernels, slots, rows, pending = recoverssm_kernels(), ints(FIRST_SLOTS), ints(RECORD_ROWS), ints(PENDING)
    lengths, eager, plan = ints([3, 1, 2, 2, 1]), ints([0, 0, 0, 1, 0]), [empty(REQUESTS, dtype=I32) for _ in range(4)]
    kernels._defer_commit_kernel[REQUESTS,](slots, lengths, rows, pending, eager, 0, 1, num_warps=1)
    equal("the lengths", lengths, ints([0, 0, 2, 2, 0]))
    equal("the pending counts", pending, ints([1, 0, 1, 3, 0]))
    kernels._prepare_flush_plan_kernel[REQUESTS,](slots, rows, pending, *plan, 0, 1, SPEC_QUERY_LEN=3, num_warps=1)
    equal("the plan", torch.stack(plan), ints([[3, 1, 0, 0, 1], FIRST_SLOTS, [0] * REQUESTS, [0] * REQUESTS]))


if __name__ == "__main__":
    main()
