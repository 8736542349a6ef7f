"""What a machine instruction costs beyond its stall count: the unit that it keeps busy, and when its result comes.

Every instruction takes an issue slot and its stall count, so one that is not listed here is still not free.
"""

import re
from functools import cache
from typing import NamedTuple

from warpsmith.emulator._core import Unit

TAKEN_BRANCH = 6
"""Cycles beyond its stall count."""
MEMORY = re.compile(r"LD[GS]|LDL|LD\b|ST[GSL]|ST\b|STAS|ATOM|REDG?\b|REDAS")
"""It is the access of a load, a store or an atomic."""
SIGNALLING = re.compile(r"BAR|UCGABAR|SYNCS|UBLK|UTMA|UTC|[HQI]GMMA|MEMBAR|ACQBULK|PREEXIT|(LDG)?DEPBAR|NANOSLEEP|CCTL")
"""It is what another PTX instruction with an entry in the trace comes down to."""


class Cost(NamedTuple):
    unit: Unit = Unit.Issue
    busy: float = 0
    """Cycles of the unit. For Mma and Double, multiples of the GPU's constant."""
    latency: int = 24
    """Until its scoreboard is released, if it has one."""


# From NVIDIA's table of throughputs in the CUDA Programming Guide. A scheduler has 16 lanes of integer logic, 16 that
# multiply integers or pairs, and 4 for special functions.
_COSTS = [
    (re.compile(pattern), cost)
    for pattern, cost in {
        r"MUFU|I2F\b|F2I\b|F2F\b|FRND|POPC|FLO|BREV": Cost(Unit.Special, 8, 18),
        r"D(ADD|MUL|FMA|SETP|MNMX|MMA)": Cost(Unit.Double, 1, 48),
        r"HMMA\.1688\.F\d\d(\.BF16)?$|HMMA\.1684|[IQ]MMA\.16816": Cost(Unit.Mma, 0.5, 24),
        r"[HIQB]MMA": Cost(Unit.Mma, 1, 33),
        r"IMAD\.(WIDE|HI)": Cost(Unit.Multiply, 4),
        r"IMAD|IDP|F(FMA|MUL|ADD)2|H(FMA|MUL|ADD)2": Cost(Unit.Multiply, 2),
        r"IADD3|LOP3|PLOP3|SHF\b|PRMT|F?SEL|[IF]SETP?|HSET|\w*MNMX|LEA|MOV\b|"
        r"F2FP|I2FP|F2IP|IABS|SGXT|BMSK|P2R|R2P|VOTE\b": (Cost(Unit.Integer, 2)),
        r"SHFL|MATCH|MOVM|REDUX|SYNCS": Cost(Unit.LoadStore, 1, 24),
        r"LDL|STL": Cost(Unit.LoadStore, 0, 34),
        r"R2UR|CREDUX|ELECT|VOTEU|FENCE": Cost(latency=12),
        r"UTCATOMSWS": Cost(latency=100),
    }.items()
]


@cache
def cost_of(opcode: str) -> Cost:
    if opcode.startswith(("LDTM", "STTM")):  # a register of each lane in two cycles
        registers = int(match[1]) if (match := re.search(r"\.x(\d+)", opcode)) else 1
        registers *= 4 if "256bit" in opcode else 2 if "128bit" in opcode else 1
        return Cost(Unit.Special, 2 * registers, 30 + 2 * registers)
    return next((cost for pattern, cost in _COSTS if pattern.match(opcode)), Cost())


def spilled_words(opcode: str) -> int:
    return 4 if ".128" in opcode else 2 if ".64" in opcode else 1
