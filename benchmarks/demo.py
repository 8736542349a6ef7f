"""`make demo` from an empty cache. Goals: 5 minutes, and a best kernel 1.3x as fast as its start."""

import json
import os
import subprocess
import sys
import tempfile
import time


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "warpsmith", "optimize", "kda_decode", "--json"]
        start = time.perf_counter()
        done = subprocess.run(
            command, cwd=folder, env=os.environ | {"WARPSMITH_CACHE": folder}, stdout=subprocess.PIPE, check=True
        )
    result = json.loads(done.stdout)
    print(
        f"{time.perf_counter() - start:.0f} s; {result['start_us']:.2f} us to {result['best_us']:.2f} us, "
        f"{result['start_us'] / result['best_us']:.2f}x, {result['source']} on {result['hardware']}"
    )


if __name__ == "__main__":
    main()
