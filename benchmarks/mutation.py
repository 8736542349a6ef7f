"""How many mutants the checker catches, and how many the numerical gate alone does. Goal: 98% of the harmful.

CUTLASS=CHECKOUT python benchmarks/mutation.py [SCENE...]. A mutant counts as harmless only if ptxas makes the same
machine code of it, or survivors.toml says why it is. Results are cached by content.
"""

import io
import json
import re
import sys
import tomllib
from collections import Counter, defaultdict
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import torch
from elftools.elf.elffile import ELFFile
from mutants import Mutant, mutants_of, mutate, strengthened
from scenes import OURS, UPSTREAM, examples, experts
from scenes.stage import Compilers, Stage

from warpsmith.bundle.assembler import assemble
from warpsmith.bundle.format import Bundle
from warpsmith.evaluators.cache import Cache, code_version
from warpsmith.files import cache_folder, digest

SCENES = OURS | UPSTREAM | {name: partial(examples.play, name=name) for name in examples.RECORDED}
SCENES["experts_several_a_block"] = partial(experts.routed, rows=1, blocks=5)
SCHEDULES = (1, 0, 2)
CACHE = Cache(cache_folder())
# The races of these stores (see docs/upstream.md) would hide the mutants of the loads that poll for them.
MENDED = {"routed_experts": (1679, 1699, 1737, 1741)}
mutated = lru_cache(maxsize=8)(mutate)


def cubin_of(ptx: str, arch: str) -> bytes:
    return CACHE.get(digest("cubin", ptx), lambda: assemble(ptx, [], arch).cubin)


def machine_code(ptx: str, arch: str) -> list[bytes]:
    """With its control bits: a wait is often no instruction, only a bit that makes another one stall."""
    binary = ELFFile(io.BytesIO(cubin_of(ptx, arch)))
    return [each.data() for each in binary.iter_sections() if each.name.startswith(".text")]


class Trial:
    """One scene, and what the checker says of it unchanged."""

    def __init__(self, compilers: Compilers, name: str) -> None:
        self._compilers, self._name, self._budget = compilers, name, 10**9
        unchanged = self._play(0, None, False)
        self.bundles, self._budget = list(unchanged.bundles.values()), 10**6 + 3 * unchanged.machine.instructions
        self._known = {error for seed in SCHEDULES for error in self._outcome(seed, None, False)[0]}

    def judge(self, seed: int, mutant: Mutant, trap: bool = False) -> tuple[bool, bool]:
        """Whether there is a new error, and whether the numbers are wrong. A run that stops leaves them wrong too."""
        errors, wrong = self._outcome(seed, mutant, trap)
        return bool(set(errors) - self._known), wrong

    def _play(self, seed: int, mutant: Mutant | None, trap: bool) -> Stage:
        def change(kernel: str, bundle: Bundle) -> Bundle:
            ptx = mutated(bundle.ptx, mutant, trap) if mutant and mutant.kernel == kernel else bundle.ptx
            cubin = bundle.cubin if ptx == bundle.ptx else cubin_of(ptx, bundle.arch)
            return replace(bundle, cubin=cubin, ptx=strengthened(ptx, MENDED[kernel]) if kernel in MENDED else ptx)

        SCENES[self._name](stage := Stage(self._compilers, schedule_seed=seed, budget=self._budget, change=change))
        return stage

    def _outcome(self, seed: int, mutant: Mutant | None, trap: bool) -> tuple[list[str], bool]:
        def run() -> bytes:
            stage = self._play(seed, mutant, trap)
            errors = [f"{f.kind} {sorted(f.locations)}" for f in stage.findings if f.severity == "error"]
            assert errors or all(finding.kind != "unsupported" for finding in stage.findings), stage.findings[0]
            return json.dumps([errors, bool(stage.problems)]).encode()

        code = [mutated(each.ptx, mutant, trap) if mutant else each.ptx for _, each in self.bundles]
        return tuple(json.loads(CACHE.get(digest("mutant", code_version("emulator"), self._name, seed, code), run)))


def fate(mutant: Mutant, trials: list[Trial]) -> tuple[str, bool, str]:
    """Its class, whether the numerical gate catches it, and why it survives."""
    hosts = [bundle for trial in trials for kernel, bundle in trial.bundles if kernel == mutant.kernel]
    if all(machine_code(each.ptx, each.arch) == machine_code(mutated(each.ptx, mutant), each.arch) for each in hosts):
        return "same code", False, ""
    checker = numerics = False
    for seed in SCHEDULES:  # both judges see the same runs
        for trial in trials:
            new_error, wrong = (True, True) if checker and numerics else trial.judge(seed, mutant)
            checker, numerics = checker or new_error, numerics or wrong
        if checker:
            return "caught", numerics, ""
    for entry in tomllib.loads(Path(__file__).with_name("survivors.toml").read_text())["survivor"]:
        if any(re.match(pattern, str(mutant)) for pattern in entry["mutants"]):
            return "harmless" if entry["harmless"] and not numerics else "missed", numerics, entry["reason"]
    reached = any(trial.judge(0, mutant, trap=True)[0] for trial in trials)
    return "missed", numerics, "NO REASON IS KNOWN" if reached else "No scene takes this path."


def main(names: list[str]) -> None:
    torch.set_num_threads(1)
    compilers, hosts = Compilers(), defaultdict(list)
    for trial in (Trial(compilers, name) for name in names):
        for mutant in dict.fromkeys(m for kernel, each in trial.bundles for m in mutants_of(kernel, each.ptx)):
            if mutant.kernel not in examples.RECORDED or examples.is_about(mutant.kernel, mutant.place, mutant.opcode):
                hosts[mutant].append(trial)
    tally: Counter[str] = Counter()
    for mutant, trials in hosts.items():
        kind, numerics, reason = fate(mutant, trials)
        tally.update({kind: 1, "numerics": numerics})
        print(f"{kind:10}{'numerics' * numerics:9}{mutant}  {reason}".rstrip(), flush=True)
    compilers.close()
    harmful = tally["caught"] + tally["missed"]
    print(f"\n{len(hosts)} mutants: {tally['same code']} give the same machine code, {tally['harmless']} are harmless.")
    for judge, count in (("The checker", tally["caught"]), ("The numerical gate alone", tally["numerics"])):
        print(f"{judge} catches {count} of the other {harmful}: {count / harmful:.1%}")


if __name__ == "__main__":
    main(sys.argv[1:] or list(SCENES))
