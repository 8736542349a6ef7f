"""break_wheel.py WHEEL OUT, in warpsmith's environment: the same export, with a wrong KDA kernel in it."""

import hashlib
import sys
from dataclasses import replace
from pathlib import Path

from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.export.runtime.manifest import Export
from warpsmith.export.wheel import write_wheel
from warpsmith.hardware import GPUS
from warpsmith.targets.target import find_target

export, target = Export.from_wheel(Path(sys.argv[1])), find_target("kda_decode")
manifest, good = export.manifest, target.candidate()
files = {path: export.read(path) for path in manifest.files}
assert "-5.0 * sigmoid" in good.kernel
wrong = replace(good, kernel=good.kernel.replace("-5.0 * sigmoid", "-4.5 * sigmoid"))
with Evaluator(target, Options(GPUS["gb300"])) as evaluator:
    for variant in manifest.variants:
        if variant.target == target.name:
            files[variant.bundle] = evaluator.bundle(wrong, target.contract.cases_for(variant.dims, 0)[0]).to_bytes()
            manifest.files[variant.bundle] = hashlib.sha256(files[variant.bundle]).hexdigest()
write_wheel(Path(sys.argv[2]), target.model, manifest, files)
