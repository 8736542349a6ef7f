"""The start of Kimi K3's MoE on all the ranks: router, top 16 of 896, latent down projection and shared expert.

Compile time: cfg.ranks, cfg.rows (1 to 64) and cfg.shared_width (768 at TP8, 384 at TP16). Run time: rank.
All buffers are contiguous.

  x          bf16 [rows, 7168]
  w_router   bf16 [896 / ranks, 7168], of this rank: the rows from rank * 896 / ranks on;  bias f32 [896]
  w_down     bf16 [3584 / ranks, 7168], of this rank, likewise
  w_gate_up  bf16 [2 shared_width, 7168], of this rank: gate rows, then up rows
  w_shared   bf16 [7168, shared_width], of this rank
  hidden     bf16 [rows, shared_width], scratch
  ids        i32  [rows, 16];  shares f32 [rows, 16];  latent bf16 [rows, 3584]
  shared     bf16 [rows, 7168], of this rank
  logits, gathered  mailboxes as in oproj_allreduce: f32 [64, 896] and bf16 [64, 3584]

  score = sigmoid(w_router x);  ids = the 16 highest of score + bias, in any order
  shares = score[ids] / their sum;  latent = w_down x
  shared = w_shared situ(gate x, up x), with situ(g, u) = 4 tanh(g / 4) sigmoid(g) 25 tanh(u / 25)

Where two experts tie within FP32's rounding, either is right. SiTU's inputs and result may be rounded to bf16.
Every rank must end with the same bits in ids, shares and latent.
Any row may be padding and hold anything, NaN too. It must not spoil the others, and its ids must still be 16 distinct
experts, since the next kernel loads their weights.
"""

import random
from collections.abc import Mapping

import torch

from warpsmith.contracts import Buffer, Case, Domain, Range, Write
from warpsmith.contracts.spec import Tensors, Values
from warpsmith.models.kimi_k3 import inputs, maths
from warpsmith.models.kimi_k3.shapes import EXPERTS, HIDDEN, LATENT, MAX_ROWS, TOP


def make_case(ranks: int, rows: int, family: str = "normal", **options: int) -> Case:
    """Two ranks have the shared expert's shapes of TP16, and are quick to check."""
    dims = {"ranks": ranks, "rows": rows, "shared_width": 768 if ranks == 8 else 384}
    return Case(f"tp{ranks}-{rows}" + f"-{family}" * (family != "normal"), dims, {}, family, **options)  # type: ignore[arg-type]


def cases() -> list[Case]:
    return [
        make_case(8, 1, timed=True, quick=True),
        make_case(2, 6, "mixed", epochs=3, quick=True),
        make_case(2, 6, "ties", quick=True),
        *(make_case(*shape, timed=True) for shape in ((16, 1), (8, 8), (16, 8), (8, 32), (8, 64), (16, 64))),
        make_case(2, 16, "mixed"),
        make_case(16, 8, "mixed", epochs=3),
    ]


def hidden_case(rng: random.Random, rows: range) -> Case:
    return make_case(*inputs.hidden_shape(rng, rows), rng.choice(("mixed", "ties")))


def cases_for(dims: Mapping[str, int], rng: random.Random) -> list[Case]:
    name = "tp{ranks}-{rows}".format(**dims)
    return [*inputs.variant_cases(name, dims), Case(f"{name}-ties", dims, family="ties")]


def buffers(case: Case) -> list[Buffer]:
    rows, width, bf16, f32 = case.dims["rows"], case.dims["shared_width"], torch.bfloat16, torch.float32
    return [
        Buffer("x", "input", bf16, (rows, HIDDEN)),
        Buffer("w_router", "constant", bf16, (EXPERTS // case.ranks, HIDDEN), sharded=True),
        Buffer("w_down", "constant", bf16, (LATENT // case.ranks, HIDDEN), sharded=True),
        Buffer("w_gate_up", "constant", bf16, (2 * width, HIDDEN), sharded=True),
        Buffer("w_shared", "constant", bf16, (HIDDEN, width), sharded=True),
        Buffer("bias", "constant", f32, (EXPERTS,)),
        Buffer("ids", "output", torch.int32, (rows, TOP)),
        Buffer("shares", "output", f32, (rows, TOP)),
        Buffer("latent", "output", bf16, (rows, LATENT)),
        Buffer("shared", "output", bf16, (rows, HIDDEN), sharded=True),
        Buffer("hidden", "scratch", bf16, (rows, width)),
        Buffer("logits", "mailbox", f32, (MAX_ROWS, EXPERTS)),
        Buffer("gathered", "mailbox", bf16, (MAX_ROWS, LATENT)),
    ]


def domain(case: Case) -> Domain:
    return Domain({"ids": Range(0, EXPERTS - 1, distinct=True)}, padded=["x", "ids", "shares", "latent", "shared"])


def moved_bytes(case: Case) -> int:
    return sum(buffer.size_bytes for buffer in buffers(case) if buffer.is_judged)


def generate(case: Case, rng: torch.Generator) -> Values:
    def matrix(buffer: Buffer) -> torch.Tensor:
        weights = inputs.weights((case.ranks, *buffer.shape), rng)
        if case.family == "ties" and buffer.name == "w_router":  # in runs of 7, so the 16th and the 17th are equal
            runs = weights.view(-1, 7, HIDDEN)
            runs.copy_(runs[:, :1].clone())
        return weights

    bias = torch.randn(EXPERTS, generator=rng) * (0 if case.family == "ties" else 0.05)
    bias -= 1.5 * torch.rand(1, generator=rng) * (case.family != "normal")  # so score + bias may have either sign
    lazy = {buffer.name: lambda buffer=buffer: matrix(buffer) for buffer in buffers(case)[1:5]}
    return {"x": inputs.activations((case.dims["rows"], HIDDEN), case.family, rng), "bias": bias, **lazy}


def reference(case: Case, tensors: Tensors, dtype: torch.dtype) -> list[Write]:
    x, router = tensors["x"].to(dtype), tensors["w_router"].flatten(0, 1)
    logits = maths.linear(x, router)
    # What FP32 sums of these products may be off by, in any order and on any tensor core.
    doubt = 2**-20 * maths.linear(x.abs(), router.abs())
    ids = _choice(logits, doubt, tensors["bias"], tensors.get("ids after"))
    if dtype != torch.float64:
        logits = logits + doubt * (-1) ** torch.zeros_like(logits).scatter_(1, ids[:, ::2], 1)
    scores = logits.sigmoid().gather(1, ids)
    gate, up = maths.rounded(maths.linear(x, tensors["w_gate_up"])).chunk(2, -1)
    return [
        Write("ids", ids.int()),
        Write("shares", scores / scores.sum(1, keepdim=True)),
        Write("latent", maths.linear(x, tensors["w_down"].flatten(0, 1))),
        Write("shared", maths.linear(maths.rounded(maths.situ(gate, up)), tensors["w_shared"])),
    ]


def _choice(logits: torch.Tensor, doubt: torch.Tensor, bias: torch.Tensor, made: torch.Tensor | None) -> torch.Tensor:
    """The kernel's own choice, in the rows where no expert that it left out is surely better than one that it took."""
    best = (logits.sigmoid() + bias).topk(TOP).indices
    if made is None:
        return best
    made = made.long().clamp(0, EXPERTS - 1)
    taken = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, made, True)
    low, high = ((logits + sign * doubt).sigmoid() + bias + sign * 2**-22 for sign in (-1, 1))
    sound = high.masked_fill(~taken, torch.inf).amin(1) >= low.masked_fill(taken, -torch.inf).amax(1)
    return torch.where((sound & (taken.sum(1) == TOP))[:, None], made, best)
