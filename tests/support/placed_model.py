"""The tiny model with `placed_sum` as its only target, in a site of its own."""

import os
import shutil
from pathlib import Path

from support import warpsmith

HERE = Path(__file__).parent
PLACED_SUM = HERE / "placed_sum"
PLACES = [(1, -1), (2, -1), (3, -1), (1, 1), (2, 2)]
VARIANTS = [{"rows": 1, "ranks": 2, "count": count, "slot": slot} for count, slot in PLACES]


def install(folder, monkeypatch):
    """For every process that is started from now on."""
    package = shutil.copytree(HERE / "tiny_site", folder / "site") / "tiny_model"
    shutil.copytree(PLACED_SUM, package / "targets/placed_sum")
    text = (package / "deployment.py").read_text().replace("tiny_gate", "placed_sum")
    (package / "deployment.py").write_text(
        text[: text.index("return [")] + f'return [x | {{"ranks": self.tp}} for x in {VARIANTS}]\n'
    )
    monkeypatch.setenv("PYTHONPATH", str(package.parent), prepend=os.pathsep)


def export(folder, drafts=7):
    options = ["--tp", 2, "--drafts", drafts, "--gpu", "gb300", "--estimate", "--allow-estimated"]
    return warpsmith("export", "--target", "tiny", "--out", folder / "dist", *options)[0]
