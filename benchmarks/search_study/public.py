"""Recipes for the public CuTe DSL kernels that the study compares with. They run in vLLM's environment.

Every tensor is cold, as a target's are. A kernel gets the layout that it prefers, and PDL if it has that.
"""

import importlib
from typing import Any

import torch

from warpsmith.evaluators.timing.capture import Capture
from warpsmith.evaluators.timing.tape import Tape

BF16, F32, I32 = torch.bfloat16, torch.float32, torch.int32


def _module(name: str) -> Any:
    return importlib.import_module(name)


def _counting(capture: Capture, count: int, step: int = 1, first: int = 0) -> torch.Tensor:
    return capture.state(count, dtype=I32).copy_(first + step * torch.arange(count))


def flashinfer_norm(rows: int) -> Tape:
    x, weight, out = (
        (capture := Capture()).weight(rows, 7168),
        capture.weight(7168),
        capture.state(rows, 7168, dtype=BF16),
    )
    return capture.record(
        lambda _: _module("flashinfer.norm.kernels.rmsnorm").rmsnorm_cute(x, weight, out, enable_pdl=True)
    )


def quack_norm(rows: int) -> Tape:
    x, weight = (capture := Capture()).weight(rows, 7168), capture.weight(7168)
    return capture.record(lambda _: _module("quack.rmsnorm").rmsnorm_fwd(x, weight))


def quack_rope(rows: int) -> Tape:
    """The queries and the keys as one tensor, and so in one launch."""
    x, table = (capture := Capture()).weight(rows, 1, 40, 128), capture.weight(2, 4096, 64, dtype=F32)
    positions = _counting(capture, rows, 7)
    return capture.record(lambda _: _module("quack.rotary").apply_rotary(x, table[0], table[1], positions))


def flashinfer_recurrent(rows: int) -> Tape:
    """It updates its state in place."""
    capture = Capture()
    q, k, v = (capture.weight(rows, 1, heads, 128) for heads in (4, 4, 8))
    (a, b), (decay, bias) = (capture.weight(rows, 1, 8) for _ in "ab"), (capture.weight(8, dtype=F32) for _ in "ab")
    state, out = capture.state(rows, 8, 128, 128, dtype=F32), capture.state(rows, 1, 8, 128, dtype=BF16)

    def step(_: int) -> None:
        decode = _module("flashinfer.gdn_decode").gated_delta_rule_decode_pretranspose
        decode(q, k, v, state, decay, a, bias, b, output=out, use_qk_l2norm=False)

    step(0)  # its first call also makes its tables
    return capture.record(step)


def flashinfer_attention(rows: int, pages: int, splits: str) -> Tape:
    capture = Capture()
    keys, values = (capture.weight(pages, 16, 8, 128) for _ in "kv")
    q, out, lse = (
        capture.weight(rows, 32, 128),
        capture.state(rows, 32, 128, dtype=BF16),
        capture.state(rows, 32, dtype=F32),
    )
    kind = _module("flashinfer.cute_dsl.attention.wrappers.batch_decode").BatchDecodePagedCuteDSLWrapper
    wrapper = kind(capture.state(64 << 20, dtype=torch.uint8))
    tables = (
        _counting(capture, rows + 1, pages // rows),
        _counting(capture, pages),
        _counting(capture, rows, 0, 16 * pages // rows),
    )
    wrapper.plan(*tables, 32, 8, 128, 16, q_data_type=BF16, kv_splits=None if splits == "auto" else int(splits))
    return capture.record(lambda _: wrapper.run(q, keys, values, out=out, lse=lse))


def flashinfer_gemm(rows: int, kernel: str) -> Tape:
    """With its default tactic, and the weight stored with K innermost."""
    x, weight = (capture := Capture()).weight(rows, 7168), capture.weight(256, 7168)
    out, module = capture.state(rows, 256, dtype=BF16), _module(f"flashinfer.gemm.kernels.dense_bf16_gemm_{kernel}")
    run, tactic = getattr(module, f"run_{kernel.removeprefix('sm100_')}_dense"), module.default_tactic(rows, 256, 7168)
    bias = {"bias": None} if kernel == "sm100_splitk" else {}
    return capture.record(lambda _: run(a=x, b=weight.T, out=out, pdl=True, tactic=tactic, **bias))
