import json

from warpsmith.cli import common
from warpsmith.targets.candidate import KERNEL
from warpsmith.targets.target import built_in_targets


def targets(as_json: common.JsonOption = False) -> None:
    """List the built-in targets."""
    found = [{"name": target.name, "kernel": str(target.folder / KERNEL)} for target in built_in_targets()]
    width = max(len(each["name"]) for each in found)
    lines = [f"{each['name']:{width}}  {each['kernel']}" for each in found]
    common.emit(json.dumps(found) if as_json else "\n".join(lines))
