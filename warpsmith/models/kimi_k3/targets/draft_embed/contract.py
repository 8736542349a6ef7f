"""The input of Kimi K3's DSpark drafter on all the ranks: each token's embedding, and its norm.

Compile time: cfg.ranks, cfg.rows (1 to 56) and cfg.shard (the tokens of the vocabulary that a rank has: 20480 at TP8,
10240 at TP16). Run time: rank. All buffers are contiguous.

  ids       i32  [rows]
  table     bf16 [shard, 7168], of this rank: the tokens from rank * shard on
  norm      bf16 [7168]
  residual, out  bf16 [rows, 7168]
  embedded, present  mailboxes as in oproj_allreduce: bf16 [rows, 7168] and i32 [ranks]

  residual = the table's row for the id, or zeros if no rank has it
  out = rms(residual; norm)

Every rank must end with the same bits.
"""

import random
from collections.abc import Mapping

import numpy as np
import torch

from warpsmith.contracts import Buffer, Case, Domain, Range, Write
from warpsmith.contracts.spec import Tensors, Values
from warpsmith.models.kimi_k3 import inputs, maths
from warpsmith.models.kimi_k3.shapes import HIDDEN, MOST_DRAFTING, MOST_DRAFTS, VOCABULARY

_LISTED_TOKENS = 61


def make_case(ranks: int, rows: int, family: str = "normal", **options: int) -> Case:
    """Two ranks have the shapes of TP16, and are quick to check."""
    dims = {"ranks": ranks, "rows": rows, "shard": VOCABULARY // (8 if ranks == 8 else 16)}
    return Case(_name(dims) + f"-{family}" * (family != "normal"), dims, {}, family, **options)  # type: ignore[arg-type]


def _name(dims: Mapping[str, int]) -> str:
    return "tp{ranks}-{rows}-{shard}".format(**dims)


def cases() -> list[Case]:
    return [
        make_case(2, 7, timed=True, quick=True),
        make_case(2, 6, "mixed", epochs=3, quick=True),
        make_case(2, 1, "outliers"),
        *(make_case(*shape, timed=True) for shape in ((16, 7), (8, 7), (16, 56))),
    ]


def hidden_case(rng: random.Random, rows: range) -> Case:
    return make_case(*inputs.hidden_shape(rng, range(rows[0], min(rows[-1], MOST_DRAFTING * MOST_DRAFTS) + 1)), "mixed")


def cases_for(dims: Mapping[str, int], rng: random.Random) -> list[Case]:
    return inputs.variant_cases(_name(dims), dims)


def buffers(case: Case) -> list[Buffer]:
    rows, bf16 = case.dims["rows"], torch.bfloat16
    return [
        Buffer("ids", "settled_input", torch.int32, (rows,)),
        Buffer("table", "constant", bf16, (case.dims["shard"], HIDDEN), sharded=True),
        Buffer("norm", "constant", bf16, (HIDDEN,)),
        *(Buffer(name, "output", bf16, (rows, HIDDEN)) for name in ("residual", "out")),
        Buffer("embedded", "mailbox", bf16, (rows, HIDDEN)),
        Buffer("present", "mailbox", torch.int32, (case.ranks,)),
    ]


def domain(case: Case) -> Domain:
    vocabulary = case.ranks * case.dims["shard"]
    return Domain({"ids": Range(0, vocabulary - 1, empty=[-1, vocabulary])})


def moved_bytes(case: Case) -> int:
    return 2 * HIDDEN * (2 * case.dims["rows"] + 1)


def generate(case: Case, rng: torch.Generator) -> Values:
    """Only the rows that a call may ask for have values. The others are zeros that take no memory."""
    vocabulary = case.ranks * case.dims["shard"]
    listed = torch.linspace(0, vocabulary - 1, _LISTED_TOKENS).long()
    edges = inputs.shard_edges(case.ranks, case.dims["shard"])

    def table() -> torch.Tensor:
        filled = torch.cat([listed, edges, case.drawn.get("ids", listed)]).clamp(0, vocabulary - 1).unique()
        rows = torch.from_numpy(np.zeros((vocabulary, HIDDEN), np.int16)).view(torch.bfloat16)
        rows[filled] = inputs.activations((len(filled), HIDDEN), case.family, rng).bfloat16()
        return rows.view(case.ranks, -1, HIDDEN)

    # All but one of a request's ids are the mask token. So the normal family has one rank send all the rows.
    choices = listed[listed < case.dims["shard"]] if case.family == "normal" else listed
    ids = choices[torch.randint(len(choices), (case.dims["rows"],), generator=rng)]
    if case.family == "mixed":
        ids[:4] = edges[torch.randperm(len(edges), generator=rng)][: min(4, len(ids))]
    return {"ids": ids, "table": table, "norm": inputs.norm_weight(HIDDEN, rng)}


def reference(case: Case, tensors: Tensors, dtype: torch.dtype) -> list[Write]:
    table, ids = tensors["table"].flatten(0, 1), tensors["ids"].long()
    inside = ids.clamp(0, len(table) - 1)
    rows = table[inside].to(dtype) * (ids == inside)[:, None]
    return [Write("residual", rows), Write("out", maths.rms_norm(rows, tensors["norm"]))]
