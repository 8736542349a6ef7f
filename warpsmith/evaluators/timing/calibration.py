"""Constants of the timing model that were measured on the user's own card, and the file that keeps them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import pydantic

from warpsmith.errors import InputError
from warpsmith.files import read_text, write_atomically
from warpsmith.hardware import Gpu

Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]


class Constants(pydantic.BaseModel, extra="forbid"):
    """Fields of Gpu."""

    boundary_us: Positive
    pdl_boundary_us: Positive
    sustained_tb_s: Positive
    hbm_write_cost: Positive
    l2_cycles: pydantic.PositiveInt
    dram_cycles: pydantic.PositiveInt


class Calibration(pydantic.BaseModel, extra="forbid"):
    format: Literal[1] = 1
    card: str
    date: str
    constants: Constants


def path_of(gpu: Gpu) -> Path:
    return Path("runs", f"calibration-{gpu.name}.json")


def recalibrate(gpu: Gpu, ceilings: Mapping[str, float], card: str, date: str) -> Path:
    """From a kit's ceilings. Raises ValueError, and writes nothing, if no card could have them."""
    if not 0 < (read := ceilings["read_tb_s"]) <= gpu.peak_tb_s or ceilings["copy_tb_s"] <= 0:
        raise ValueError(f"a bandwidth of {read:.3g} TB/s is impossible on a {gpu.name}")
    constants = Constants(
        boundary_us=ceilings["boundary_us"],
        pdl_boundary_us=ceilings["pdl_boundary_us"],
        sustained_tb_s=read,
        hbm_write_cost=max(1, 2 * read / ceilings["copy_tb_s"] - 1),
        l2_cycles=max(1, round(ceilings["l2_latency_ns"] * gpu.clock_ghz)),
        dram_cycles=max(1, round(ceilings["dram_latency_ns"] * gpu.clock_ghz)),
    )
    write_atomically(path_of(gpu), Calibration(card=card, date=date, constants=constants).model_dump_json(indent=1))
    return path_of(gpu)


def calibrated(gpu: Gpu) -> Gpu:
    if not (path := path_of(gpu)).exists():
        return gpu
    try:
        return replace(gpu, **Calibration.model_validate_json(read_text(path)).constants.model_dump())
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise InputError(f"{path}: {where}: {first['msg']}. Import the kit's results again, or remove it") from None
