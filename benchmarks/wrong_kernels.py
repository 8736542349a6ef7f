"""How many wrong kernels a full verdict refuses. Goal: 99% of the harmful ones, among 500 mutants or more.

python benchmarks/wrong_kernels.py [--cheap] [TARGET...]. A mutant meets the cases of a full verdict, cheapest first,
until one refuses it. It counts as harmless only if wrong_kernels.toml says why it is, or if the quick and the largest
shapes compile to the same code. One with a reason meets only the first shapes, as all do with --cheap.
Results are cached by content.
"""

import json
import random
import re
import sys
import tomllib
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import torch
from mistakes import KERNEL, Mistake, mistakes_in, traced_types
from shared_code import owned_by

from warpsmith.contracts.spec import Case
from warpsmith.errors import CandidateError
from warpsmith.evaluators.cache import Cache
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.evaluators.requests import compile_request
from warpsmith.files import cache_folder, digest
from warpsmith.hardware import GPUS
from warpsmith.models.kimi_k3.model import MODEL
from warpsmith.targets.candidate import Candidate, dims_key
from warpsmith.targets.library import Library
from warpsmith.targets.target import find_target

SEED, FIRST_SHAPES = 0, 2
COUNTS = {
    "attn_res": 70,
    "kda_decode": 150,
    "mla_decode": 75,
    "projection": 60,
    "oproj_allreduce": 40,
    "moe_front": 45,
    "moe_experts": 38,
    "moe_tail": 45,
    "moe_block": 10,
    "kda_block": 12,
    "dense_up": 10,
    "verify": 30,
    "markov": 20,
    "draft_keys": 15,
    "draft_embed": 15,
    "draft_attention": 10,
    "draft_mlp": 15,
    "kda_layer": 2,
    "mla_layer": 2,
}
"""More of the kernels that are quicker to check."""
ATTENTION = {"kda_layer": "kda_decode", "mla_layer": "mla_decode"}
"""A layer has no device code of its own, so its mutants are in that step."""
REASONS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())["survivor"]


class Mutant(NamedTuple):
    mistake: Mistake
    candidate: Candidate
    shapes: set[str]
    """Of the listed cases, those that compile the line."""


class Fate(NamedTuple):
    kind: str
    """refused, missed, harmless, same code or no compile."""
    why: str


def mutants_of(evaluator: Evaluator, count: int, seed: int = SEED, cases: Sequence[Case] = ()) -> list[Mutant]:
    """The operators take turns, so that the rare ones are all used. `cases` are those whose code is to be mutated."""
    own, contract = evaluator.target.candidate(), evaluator.contract
    if step := ATTENTION.get(evaluator.target.name):
        with Evaluator(find_target(step), evaluator.options) as inner:
            found = mutants_of(inner, count, seed, inner.contract.cases[:1])
        shapes = {dims_key(case.dims) for case in contract.cases}
        module = f"{MODEL.package}.targets.{step}.kernel"
        return [Mutant(each.mistake, _with_source(own, module, each.mistake.source), shapes) for each in found]
    by_shape = {dims_key(case.dims): case for case in cases or contract.cases}
    types = {shape: _types(evaluator, own, case) for shape, case in by_shape.items()}
    merged = {place: kind for each in types.values() for place, kind in each.items()}
    merged |= {place: kind for each in types.values() for place, kind in each.items() if kind != "python"}
    values = contract.generate(contract.cases[0], torch.Generator().manual_seed(seed))
    usual = {name: value.flatten()[0].item() for name, value in values.items() if isinstance(value, torch.Tensor)}
    by_operator: dict[str, list[Mistake]] = {}
    usual |= {**contract.cases[0].scalars, "rank": 0}
    for module, source in {KERNEL: own.kernel, **owned_by(evaluator.target.name)}.items():
        for mistake in mistakes_in(module, source, merged, usual):
            by_operator.setdefault(mistake.operator, []).append(mistake)
    for group in by_operator.values():
        group.sort(key=lambda mistake: digest(seed, mistake.name))
    groups = random.Random(seed).sample(list(by_operator.values()), len(by_operator))
    chosen = [mistake for turn in zip_longest(*groups) for mistake in turn if mistake][:count]
    return [
        Mutant(each, _with_source(own, each.module, each.source), {s for s in types if each.place in types[s]})
        for each in chosen
    ]


def _with_source(own: Candidate, module: str, source: str) -> Candidate:
    return replace(own, kernel=source) if module == KERNEL else replace(own, library=Library({module: source}))


def _types(evaluator: Evaluator, own: Candidate, case: Case) -> dict[str, str]:
    request = compile_request(evaluator.gpu, evaluator.contract, case, own, evaluator.config(own, case))
    shared = owned_by(evaluator.target.name)
    key = digest("types", asdict(request), shared)
    return dict(json.loads(Cache(cache_folder()).get(key, lambda: json.dumps(traced_types(request, shared)).encode())))


def reason_for(target: str, mistake: Mistake) -> Fate | None:
    for entry in REASONS:
        if any(re.match(pattern, f"{ATTENTION.get(target, target)} {mistake.name}") for pattern in entry["mutants"]):
            return Fate("harmless" if entry["harmless"] else "missed", entry["reason"])
    return None


def fate_of(evaluator: Evaluator, mutant: Mutant, cheap: bool = False) -> Fate:
    contract, own, known = (
        evaluator.contract,
        evaluator.target.candidate(),
        reason_for(evaluator.target.name, mutant.mistake),
    )
    cases, listed = evaluator.cases(True, SEED), {dims_key(case.dims) for case in contract.cases}
    toured = {dims_key(case.dims) for case in cases if case.name.endswith("-tour")}
    by_shape: dict[str, list[Case]] = {}
    for case in sorted(cases, key=lambda case: (bool(case.moves), case.ranks * contract.moved_bytes(case))):
        by_shape.setdefault(dims_key(case.dims), []).append(case)

    def promise(shape: str) -> tuple[bool, bool, bool, int]:
        """A toured shape with several rows has the most to show for its cost."""
        first = by_shape[shape][0]
        return (
            shape not in toured,
            first.dims["rows"] == 1,
            shape not in listed,
            first.ranks * contract.moved_bytes(first),
        )

    shapes = sorted((shape for shape in by_shape if shape in mutant.shapes or shape not in listed), key=promise)
    changed, some = 0, cheap or bool(known)
    largest = sorted((shape for shape in shapes if shape in listed), key=lambda s: -by_shape[s][0].dims["rows"])[:2]
    for shape in dict.fromkeys(
        [*(each for each in shapes if each in toured), *largest[:1], *shapes] if not some else shapes
    ):
        if not changed and shape not in toured and shape not in largest:
            continue
        if some and changed >= (FIRST_SHAPES if shape in toured else 1):
            break
        try:
            codes = {evaluator.bundle(each, by_shape[shape][0]).fingerprint() for each in (mutant.candidate, own)}
        except CandidateError as error:
            return Fate("no compile", str(error).partition("\n")[0])
        changed += len(codes) - 1
        for case in by_shape[shape] if len(codes) > 1 else ():
            if some and case.quick == bool(case.moves) and shape in toured:
                continue
            [result] = evaluator.check_on_cpu(mutant.candidate, [case], SEED)
            assert result.outcome != "error", result.problem
            if result.outcome != "pass":
                return Fate("refused", f"{result.gate} gate, {'drawn' if case.moves else 'listed'} case {case.name}")
    return known or (Fate("missed", "NO REASON IS KNOWN") if changed else Fate("same code", ""))


def main(names: Sequence[str], cheap: bool) -> None:
    kinds, drawn = Counter[str](), 0
    by_operator: dict[str, Counter[str]] = {}
    for name in names:
        with (
            Evaluator(find_target(name), Options(GPUS["gb300"])) as evaluator,
            ThreadPoolExecutor(evaluator.options.workers) as pool,
        ):
            mutants = mutants_of(evaluator, COUNTS[name])
            for mutant, fate in zip(
                mutants, pool.map(lambda each: fate_of(evaluator, each, cheap), mutants), strict=True
            ):
                print(f"{fate.kind:11}{name} {mutant.mistake.name}  [{fate.why}]", flush=True)
                kinds[fate.kind] += 1
                drawn += "drawn case" in fate.why
                by_operator.setdefault(mutant.mistake.operator, Counter())[fate.kind] += 1
    print()
    for operator, tally in sorted(by_operator.items()):
        print(f"{operator:17}", ", ".join(f"{count} {kind}" for kind, count in tally.most_common()))
    harmful = kinds["refused"] + kinds["missed"]
    print(f"\n{kinds.total() - kinds['no compile']} mutants compile, and {kinds['no compile']} more do not.")
    print(f"{kinds['same code']} give the same code, and {kinds['harmless']} are harmless for a stated reason.")
    print(f"The verdict refuses {kinds['refused']} of the other {harmful}: {kinds['refused'] / harmful:.1%}.")
    print(f"{drawn} of those had passed their shape's listed cases, and took a drawn call.")


if __name__ == "__main__":
    main([each for each in sys.argv[1:] if each != "--cheap"] or list(COUNTS), "--cheap" in sys.argv)
