"""One KDA layer of Kimi K3 on all the ranks, from its normed input to the next layer's.

It is the chain of six targets, whose contracts hold as they stand. A buffer `name` of a step is `step_name` here:

  projection (projection)  x is the layer's input
  attention  (kda_decode)  projected = projection_out
  oproj      (oproj_allreduce)  x = attention_out
  front      (moe_front)   x = oproj_out
  experts    (moe_experts) latent = front_latent, ids = front_ids
  tail       (moe_tail)    routed = experts_routed, shares = front_shares, shared = front_shared, and the prefix and
                           blocks of oproj. tail_out is the next layer's input

Compile time: cfg.ranks, cfg.requests, cfg.tokens, cfg.rows, cfg.num_blocks, cfg.has_prefix (oproj's) and
cfg.write_index (the tail's). Each step's dimensions and built-in parameters are there too, as cfg.step_name. A
parameter of that name replaces the step's, unless it is "own". A launcher may take all buffers as one tuple, `buffers`.

The rows that attention takes as padding may hold anything in every step. No buffer of the layer is settled: a step may
read its settled buffers early only if the launches before it have waited for the kernel before the layer.
"""

import random
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from warpsmith.contracts import Buffer, Case, Domain, Write, chain
from warpsmith.contracts.chain import Step
from warpsmith.contracts.spec import Tensors, Values
from warpsmith.models.kimi_k3 import residual
from warpsmith.models.kimi_k3.shapes import EXPERTS, HEADS, TOP
from warpsmith.models.kimi_k3.targets.kda_decode import contract as kda
from warpsmith.models.kimi_k3.targets.moe_experts import contract as experts
from warpsmith.models.kimi_k3.targets.moe_front import contract as front
from warpsmith.models.kimi_k3.targets.moe_tail import contract as tail
from warpsmith.models.kimi_k3.targets.oproj_allreduce import contract as oproj
from warpsmith.models.kimi_k3.targets.projection import contract as projection

FEW_EXPERTS = 20  # that the router may choose from, in every family but `normal`
Attention = Callable[[int, int, int, str], tuple[str, Step]]
"""From TP, requests, tokens and family: the projection's shape, and the step after it."""


def kda_attention(tp: int, requests: int, tokens: int, family: str) -> tuple[str, Step]:
    case = kda.make_case(HEADS // tp, requests, tokens, family)
    return f"kda-tp{tp}", Step("attention", kda, case, {"projected": "projection_out"})


class Layer:
    """The functions of a contract, for a layer with either kind of attention."""

    def __init__(self, attention: Attention) -> None:
        self._attention = attention

    def make_case(self, ranks: int, requests: int, tokens: int = 1, family: str = "normal", **options: int) -> Case:
        """Two ranks have the shapes of TP16, and are quick to check."""
        dims = {"ranks": ranks, "requests": requests, "tokens": tokens, "rows": requests * tokens}
        dims |= {"num_blocks": 4, "has_prefix": 1, "write_index": -1}
        return self._case(f"tp{ranks}-{requests}x{tokens}", dims, family, **options)

    def cases_for(self, dims: Mapping[str, int], rng: random.Random) -> list[Case]:
        name = "tp{ranks}-{requests}x{tokens}-".format(**dims) + residual.place_name(dims)
        return [self._case(name, dims, "few", timed=True), self._case(name, dims, "mixed", epochs=2)]

    def parts(self, case: Case) -> dict[str, tuple[str, Mapping[str, int]]]:
        return chain.parts(self._steps(case))

    def cases(self) -> list[Case]:
        return [
            self.make_case(2, 1, 1, "few", timed=True, quick=True),
            self.make_case(2, 3, 2, "mixed", epochs=3, quick=True),
            self.make_case(2, 1, 1, "cancelling"),
            self.make_case(8, 1, 1, "few", epochs=3, timed=True),
            self.make_case(16, 1, 8, timed=True),
        ]

    def hidden_case(self, rng: random.Random, rows: range) -> Case:
        return self.make_case(2, rng.choice(rows), 1, "mixed", epochs=2)

    def buffers(self, case: Case) -> list[Buffer]:
        return chain.buffers(self._steps(case))

    def domain(self, case: Case) -> Domain:
        return chain.domain(self._steps(case))

    def moved_bytes(self, case: Case) -> int:
        """With the 16 experts that any routing reads."""
        steps = [
            replace(s, case=experts.make_case(_tp(case), 1)) if s.contract is experts else s for s in self._steps(case)
        ]
        return chain.moved_bytes(steps)

    def moved_bytes_after(self, case: Case, tensors: Tensors) -> int:
        """With the experts that the rows have really touched."""
        one, ids = experts.make_case(_tp(case), 1), tensors["front_ids"].reshape(-1, case.dims["rows"], TOP)[0]
        return self.moved_bytes(case) + experts.moved_bytes(replace(one, drawn={"ids": ids})) - experts.moved_bytes(one)

    def generate(self, case: Case, rng: torch.Generator) -> Values:
        steps, steady = self._steps(case), torch.Generator().manual_seed(rng.initial_seed())
        count = int(case.drawn.get("allowed", EXPERTS if case.family == "normal" else FEW_EXPERTS))
        allowed = torch.randperm(EXPERTS, generator=steady)[:count]
        weights = {
            f"experts_{name}": each for name, each in experts.expert_weights(steps[4].case, allowed, rng).items()
        }
        return {
            **chain.generate(steps, rng),
            **weights,
            "front_bias": torch.full((EXPERTS,), -2.0).index_fill(0, allowed, 0),
        }

    def reference(self, case: Case, tensors: Tensors, dtype: torch.dtype) -> list[Write]:
        return chain.reference(self._steps(case), tensors, dtype)

    def _case(self, name: str, dims: Mapping[str, int], family: str, **options: int) -> Case:
        case = Case(name + f"-{family}" * (family != "normal"), dims, family=family, **options)  # type: ignore[arg-type]
        return replace(case, scalars=chain.scalars(self._steps(case)))

    def _steps(self, case: Case) -> list[Step]:
        requests, tokens = case.dims["requests"], case.dims["tokens"]
        family, mixing = (case.family if case.family == kind else "normal" for kind in ("mixed", "cancelling"))
        ranks, tp, rows = case.ranks, _tp(case), requests * tokens
        shape, attention = self._attention(tp, requests, tokens, family)
        blocks, has_prefix, writes = case.dims["num_blocks"], case.dims["has_prefix"], case.dims["write_index"] >= 0
        carried = {"prefix": "oproj_prefix", "blocks": "oproj_blocks"}
        steps = [
            Step("projection", projection, projection.make_case(shape, rows)),
            attention,
            Step("oproj", oproj, oproj.make_case(ranks, rows, mixing, blocks, has_prefix), {"x": "attention_out"}),
            Step("front", front, front.make_case(ranks, rows), {"x": "oproj_out"}),
            Step("experts", experts, experts.make_case(tp, rows), {"latent": "front_latent", "ids": "front_ids"}),
            Step(
                "tail",
                tail,
                tail.make_case(ranks, rows, mixing, blocks, writes),
                {"routed": "experts_routed", "shares": "front_shares", "shared": "front_shared", **carried},
            ),
        ]
        return [step.within(case) for step in steps]


def _tp(case: Case) -> int:
    return 8 if case.ranks == 8 else 16


_LAYER = Layer(kda_attention)
make_case, cases, hidden_case, buffers = _LAYER.make_case, _LAYER.cases, _LAYER.hidden_case, _LAYER.buffers
moved_bytes, generate, reference = _LAYER.moved_bytes, _LAYER.generate, _LAYER.reference
cases_for, parts, domain = _LAYER.cases_for, _LAYER.parts, _LAYER.domain
moved_bytes_after = _LAYER.moved_bytes_after
