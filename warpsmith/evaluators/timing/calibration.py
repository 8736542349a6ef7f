"""Constants of the timing model that were measured on the user's own card, and the file that keeps them."""

import itertools
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Literal

import pydantic

from warpsmith.errors import InputError, unknown
from warpsmith.files import read_text, write_atomically
from warpsmith.hardware import Gpu

Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
_CONSTANTS = [each.name for each in fields(Gpu) if each.type is float and each.name != "peak_tb_s"]
# The ceilings in nanoseconds that are a constant in cycles, less the cycles of the probe's own instructions.
_IN_CYCLES = {
    "l1_latency_ns": ("l1_cycles", 7),
    "shared_latency_ns": ("shared_cycles", 0),
    "peer_latency_ns": ("peer_cycles", 0),
    "block_start_ns": ("block_start_cycles", 0),
    "block_dispatch_ns": ("block_dispatch_cycles", 0),
    "barrier_ns": ("barrier_cycles", 2),
    "cluster_barrier_ns": ("cluster_barrier_cycles", 0),
    "fence_ns": ("fence_cycles", 0),
    "system_fence_ns": ("system_fence_cycles", 0),
    "atomic_ns": ("atomic_cycles", 0),
    "shortest_sleep_ns": ("shortest_sleep_cycles", 0),
    "mma_ns": ("mma_cycles", 0),
    "near_fetch_ns": ("near_fetch_cycles", 0),
    "fetch_ns": ("fetch_cycles", 0),
}


class Calibration(pydantic.BaseModel, extra="forbid"):
    format: Literal[1, 2] = 2
    card: str
    date: str
    constants: dict[str, Positive]
    """Fields of Gpu."""
    gpcs: tuple[pydantic.PositiveInt, ...] = ()

    @pydantic.field_validator("constants")
    @classmethod
    def _known(cls, constants: dict[str, float]) -> dict[str, float]:
        if stray := [name for name in constants if name not in _CONSTANTS]:
            raise ValueError(unknown("constant", stray[0], _CONSTANTS))
        return constants


def path_of(gpu: Gpu) -> Path:
    return Path("runs", f"calibration-{gpu.name}.json")


def recalibrate(gpu: Gpu, ceilings: Mapping[str, float], card: str, date: str) -> Path:
    """From a kit's ceilings. Raises ValueError, and writes nothing, if no card could have them."""
    calibration = Calibration(
        card=card, date=date, constants=constants_from(gpu, ceilings), gpcs=gpcs_from(gpu, ceilings)
    )
    write_atomically(path_of(gpu), calibration.model_dump_json(indent=1))
    return path_of(gpu)


def constants_from(gpu: Gpu, ceilings: Mapping[str, float]) -> dict[str, float]:
    """Every kit has the first six. Another that is missing, or lost in the noise, keeps its value."""
    if not 0 < (read := ceilings["read_tb_s"]) <= gpu.peak_tb_s or ceilings["copy_tb_s"] <= 0:
        raise ValueError(f"a bandwidth of {read:.3g} TB/s is impossible on a {gpu.name}")
    if not 0.2 < (clock := ceilings.get("clock_ghz", gpu.clock_ghz)) < 5:
        raise ValueError(f"a clock of {clock:.3g} GHz is impossible on a {gpu.name}")

    def cycles(name: str) -> float:
        return ceilings.get(name, 0) * clock

    dispatch_us = gpu.sms * (cycles("block_dispatch_ns") or gpu.block_dispatch_cycles) / clock / 1e3
    l2 = max(1, ceilings["l2_latency_ns"] * clock)
    basic = {
        "boundary_us": max(ceilings["boundary_us"] - dispatch_us, ceilings["boundary_us"] / 2),
        "pdl_boundary_us": ceilings["pdl_boundary_us"],
        "sustained_tb_s": read,
        "hbm_write_cost": max(1, 2 * read / ceilings["copy_tb_s"] - 1),
        "l2_cycles": l2,
        "dram_cycles": max(l2, ceilings["dram_latency_ns"] * clock),
    }
    others = {
        "clock_ghz": clock,
        **{
            name: ceilings.get(name, 0)
            for name in ("pdl_start_us", "stream_join_us", "l2_tb_s", "l2_bridge_tb_s", "l2_mb")
        },
        **{constant: cycles(name) - own for name, (constant, own) in _IN_CYCLES.items()},
        "sm_bytes_per_cycle": ceilings.get("sm_read_gb_s", 0) / clock,
        "sm_write_bytes_per_cycle": ceilings.get("sm_write_gb_s", 0) / clock,
        "bulk_copy_cycles": cycles("bulk_latency_ns") - l2,
        "nvlink_cycles": cycles("hop_ns") - l2,  # the poll that sees the store takes the rest
    }
    return {name: float(f"{value:.4g}") for name, value in (basic | {k: v for k, v in others.items() if v > 0}).items()}


def gpcs_from(gpu: Gpu, ceilings: Mapping[str, float]) -> tuple[int, ...]:
    """The layout that holds just as many clusters of each size as the card does. The SMs left over are lone pairs."""
    held = {size: ceilings.get(f"clusters_of_{size}") for size in range(3, 17)}
    layouts = (
        each for count in range(1, 9) for each in itertools.combinations_with_replacement(range(20, 3, -2), count)
    )
    for layout in (each for each in layouts if sum(each) <= gpu.sms):
        if all(sum(sms // size for sms in layout) == count for size, count in held.items()):
            pairs, odd = divmod(gpu.sms - sum(layout), 2)
            return (*layout, *[2] * pairs, *[1] * odd)
    return ()


def calibrated(gpu: Gpu) -> Gpu:
    if not (path := path_of(gpu)).exists():
        return gpu
    advice = "Import the kit's results again, or remove it"
    try:
        found = Calibration.model_validate_json(read_text(path))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}. {advice}") from None
    if found.gpcs and sum(found.gpcs) != gpu.sms:
        raise InputError(f"{path}: gpcs: they must add up to {gpu.sms} SMs. {advice}")
    return replace(gpu, **found.constants, gpcs=found.gpcs)  # type: ignore[arg-type]
