"""Prints the GPU that is present as JSON, or null. A process of its own, so the caller never loads the driver."""

import json
from dataclasses import asdict

if __name__ == "__main__":
    try:
        from warpsmith.device.driver import find_card

        print(json.dumps(asdict(find_card())))
    except (ImportError, OSError, RuntimeError):
        print("null")
