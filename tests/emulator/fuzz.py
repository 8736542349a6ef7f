"""fuzz.py MINUTES [FUZZER...] shares the time among the fuzzers, from a random seed. `make fuzz` runs it under ASan.

It prints each kind of fault once, with the seed: fuzzers.NAME(random.Random(SEED)) repeats it.
"""

import faulthandler
import random
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import sanitized_core  # noqa: F401

# isort: split
from fuzzers import FUZZERS

SLOW_SECONDS = {"real_kernel": 120}
LAST_SEED = Path(__file__).parents[2] / "build" / "last-fuzz-seed"  # for a crash, which prints none


def fuzz(name, seconds):
    outcomes, seed, end = Counter(), random.getrandbits(40), time.monotonic() + seconds
    with LAST_SEED.open("wb", buffering=0) as last:
        while time.monotonic() < end:
            seed, began = seed + 1, time.process_time()
            last.seek(0)
            last.write(f"{name} {seed}".ljust(40).encode())
            faulthandler.dump_traceback_later(600, exit=True)
            try:
                outcome = FUZZERS[name](random.Random(seed))
            except Exception as error:
                frame = traceback.extract_tb(error.__traceback__)[-1]
                outcome = f"FAULT {type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
            if (took := time.process_time() - began) > SLOW_SECONDS.get(name, 3):
                outcome = f"FAULT {took:.0f} s"
            if outcome.startswith("FAULT") and not outcomes[outcome]:
                print(f"{name}, seed {seed}: {outcome}", flush=True)
            outcomes[outcome] += 1
    print(f"{name}: {outcomes.total()} inputs in {seconds / 60:g} minutes: {dict(outcomes)}", flush=True)
    return any(outcome.startswith("FAULT") for outcome in outcomes)


if __name__ == "__main__":
    names = sys.argv[2:] or list(FUZZERS)
    sys.exit(bool(sum(fuzz(name, 60 * float(sys.argv[1]) / len(names)) for name in names)))
