import json

from warpsmith.cli.common import JsonOption
from warpsmith.kernels.target import KERNEL, built_in_targets


def targets(as_json: JsonOption = False) -> None:
    """List the built-in targets."""
    found = [{"name": target.name, "kernel": str(target.folder / KERNEL)} for target in built_in_targets()]
    print(json.dumps(found) if as_json else "\n".join(f"{each['name']:14}{each['kernel']}" for each in found))
