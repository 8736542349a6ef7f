"""The KDA core that upstream picks for each shape, under our contract."""

from typing import Any

import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32
from cutlass.cute import Pointer

from warpsmith.models.kimi_k3.shapes import EPS
from warpsmith.models.kimi_k3.upstream.support import upstream, view, with_sms

SLOTS = 1 << 10


def choose(cfg: Any, tensors: list[cute.Tensor]) -> Any:
    layouts = [(tensor.shape, tensor.stride, torch.bfloat16) for tensor in tensors]
    # How the gate is computed, as upstream's provider sets it for TP8 and TP16.
    small = 1 if cfg.tokens > 1 or cfg.rows == 1 else 2 * (cfg.rows <= 8)
    with with_sms(cfg.sms):
        return upstream("kda.prepared").core(layouts, cfg.heads, small * (cfg.heads == 12), False, 0, cfg.tokens, False)


@cute.jit
def launch(
    projected: Pointer,
    slots: Pointer,
    accepted: Pointer,
    w_fb: Pointer,
    conv_weight: Pointer,
    a_log: Pointer,
    dt_bias: Pointer,
    norm_weight: Pointer,
    conv_state: Pointer,
    state: Pointer,
    out: Pointer,
    cfg: Constexpr,
    stream: CUstream,
) -> None:
    width, verifies = 128 * cfg.heads, cfg.tokens > 1
    parts = ((0, 3 * width), (3 * width, width), (4 * width, 128), (4 * width + 128, cfg.heads))
    qkv, z, f_a, b = [view(projected + first, (cfg.rows, count), (cfg.row_stride, 1)) for first, count in parts]
    bias = view(dt_bias, (width,))
    tensors = [
        qkv,
        view(conv_weight, (3, 4, width)),
        bias,  # stands for the conv's, which it does not read
        view(conv_state, (SLOTS, 3 * width, cfg.tokens + 2), (cfg.conv_stride, 1, 3 * width)),
        f_a,
        b,
        view(a_log, (cfg.heads,)),
        bias,
        view(slots, (cfg.requests, cfg.tokens)[: 1 + verifies], (cfg.slots_stride, 1)[: 1 + verifies]),
        view(state, (SLOTS, cfg.heads, 128, 128), (cfg.state_stride, 128 * 128, 128, 1)),
        view(out, (cfg.rows, width)),
        z,
        view(norm_weight, (128,)),
    ]
    others = [view(w_fb, (width, 128)), view(accepted, (cfg.requests,))][: 1 + verifies]
    choose(cfg, tensors)(*tensors, Float32(-5), Float32(128**-0.5), Float32(EPS), *others, stream)
