"""A GPU's constants as the simulation takes them, and the other plausible sets that give an estimate its range."""

from dataclasses import replace
from typing import NamedTuple

from warpsmith.hardware import Gpu, gpc_layouts

CENTRE = "centre"
SLOWER_HOPS, OTHER_GPCS = "slower hops", "other GPCs"
_SECTOR, _INSTRUCTION = 32, 16  # bytes
_SAME = ("sm_spread", "evict_first_pressure", "tensor_macs_per_cycle")


class Scenario(NamedTuple):
    gpu: Gpu
    layout: tuple[int, ...]
    """The SMs of each GPC."""

    @property
    def cycles_per_us(self) -> float:
        return self.gpu.clock_ghz * 1e3

    def constants(self) -> dict[str, float]:
        """By the names in core/timing_constants.inc."""
        gpu, fields = self.gpu, vars(self.gpu)

        def per_sector(tb_s: float) -> float:
            return _SECTOR * gpu.clock_ghz / (tb_s * 1e3)

        return {
            **{name.removesuffix("_cycles"): value for name, value in fields.items() if name.endswith("_cycles")},
            **{name[:-3]: value * self.cycles_per_us for name, value in fields.items() if name.endswith("_us")},
            **{f"{name[:-3]}_bytes": value * 1024 for name, value in fields.items() if name.endswith("_kb")},
            **{name: fields[name] for name in _SAME},
            "cycles_per_ns": gpu.clock_ghz,
            "l2_bytes": gpu.l2_mb * 1e6,
            "sm_rate": _SECTOR / gpu.sm_bytes_per_cycle,
            "sm_write_rate": _SECTOR / gpu.sm_write_bytes_per_cycle,
            "l2_rate": per_sector(gpu.l2_tb_s),
            "l2_bridge_rate": per_sector(gpu.l2_bridge_tb_s),
            "hbm_rate": per_sector(gpu.sustained_tb_s),
            "hbm_write_rate": per_sector(gpu.sustained_tb_s) * gpu.hbm_write_cost,
            "nvlink_rate": per_sector(gpu.nvlink_tb_s),
            **{name: fields[f"{name}_cycles"] / _INSTRUCTION for name in ("near_fetch", "fetch", "cold_fetch")},
        }


def centre(gpu: Gpu) -> Scenario:
    return Scenario(gpu, gpu.gpcs or gpc_layouts(gpu)[0])


def scenarios(gpu: Gpu) -> dict[str, Scenario]:
    """docs/timing.md says why each is plausible."""
    own, microsecond = centre(gpu), gpu.clock_ghz * 1e3

    def changed(**constants: float) -> Scenario:
        return own._replace(gpu=replace(gpu, **constants))  # type: ignore[arg-type]

    def launches(factor: float) -> Scenario:
        return changed(
            **{name: getattr(gpu, name) * factor for name in ("boundary_us", "pdl_boundary_us", "pdl_start_us")}
        )

    return {
        CENTRE: own,
        "faster launches": launches(0.6),
        "slower launches": launches(1.65),
        SLOWER_HOPS: changed(nvlink_cycles=gpu.nvlink_cycles + microsecond),
        "loaded memory": changed(l2_cycles=gpu.l2_cycles * 1.35, dram_cycles=gpu.dram_cycles * 1.55),
        OTHER_GPCS: own._replace(layout=next((each for each in gpc_layouts(gpu) if each != own.layout), own.layout)),
    }
