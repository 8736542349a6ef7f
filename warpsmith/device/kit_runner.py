"""Runs a kit on an offline GPU node, and writes one JSON file for `warpsmith kit --import`."""

import argparse
import datetime
import json
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from warpsmith.device.jobs import run_jobs, run_sanitized
from warpsmith.files import write_atomically

FORMAT_VERSION = 1
# Each phase must end by this share of the time limit. What an early one leaves goes to the next.
PHASES = {"ceilings": 0.2, "kernels": 0.55, "emulator": 0.6, "torch": 0.85, "sanitizer": 1.0}


def main(folder: Path) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results.json"), help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=7.5, help="what does not fit is skipped; default: %(default)s")
    options = parser.parse_args()
    start = time.monotonic()
    plan = json.loads((folder / "plan.json").read_text())
    try:
        from warpsmith.device.driver import find_card

        card = find_card()
    except (ImportError, OSError, RuntimeError) as error:
        print(f"error: no usable GPU: {error}", file=sys.stderr)
        return 2
    if (card.arch, card.sms) != (plan["arch"], plan["sms"]):
        wanted, found = f"{plan['arch']} with {plan['sms']} SMs", f"{card.arch} with {card.sms}"
        print(f"error: this kit is for {wanted}, but the GPU is a {card.name}: {found}.", file=sys.stderr)
        print(
            f"Write it again with another --gpu; one such as {plan['gpu']}-{card.sms}sm sets the count.",
            file=sys.stderr,
        )
        return 2

    date = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    report = {"format": FORMAT_VERSION, "plan": plan, "card": asdict(card), "date": date, "results": {}}
    for phase, share in PHASES.items():
        jobs = {name: job for name, job in plan["jobs"].items() if job["phase"] == phase}
        deadline = start + 60 * options.minutes * share
        if phase == "sanitizer":
            results = (run_sanitized(folder, job, job["tool"], deadline) for job in jobs.values())
        else:
            results = run_jobs(folder, list(jobs.values()), deadline=deadline, gpus=card.count)
        for name, result in zip(jobs, results, strict=True):
            report["results"][name] = result
            report["seconds"] = round(time.monotonic() - start, 1)
            write_atomically(options.out, json.dumps(report))  # after every job, so that a kill loses one
            print(
                f"{report['seconds']:6.1f} s  {name}: {'; '.join(problems(result)) or result.get('skipped', 'done')}",
                flush=True,
            )
    print(f"wrote {options.out}; take it back and run: warpsmith kit --import {options.out.name}")
    return int(any(problems(result) for result in report["results"].values()))


def problems(result: dict[str, Any]) -> list[str]:
    """What went wrong in a job, apart from a baseline that could not run."""
    found = [result[key] for key in ("fault", "kernel_fault", "sanitizer") if key in result]
    found += [f"{form}: {text}" for form, text in result.get("instructions", {}).get("differences", {}).items()]
    contenders = result.get("contenders", {})
    return found + [
        f"{name}: {each['problem']}"
        for name, each in contenders.items()
        if "problem" in each and name != "torch.compile"
    ]
