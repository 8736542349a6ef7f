"""SiTU, the gated activation of Kimi K3's experts."""

import cutlass.cute as cute

from warpsmith.kernels.arithmetic import Floats
from warpsmith.kernels.tracing import at_call_site


@at_call_site
def situ(gate: Floats, up: Floats) -> Floats:
    """4 tanh(gate / 4) sigmoid(gate) 25 tanh(up / 25)."""
    # Not by tanh.approx, whose error is a quarter of a BF16's rounding, and would flip some of an FP8's.
    sigmoid = cute.math.rcp(1.0 + cute.math.exp(-gate, fastmath=True), approx=True, ftz=True)
    return 100.0 * cute.math.tanh(gate * 0.25) * sigmoid * cute.math.tanh(up * 0.04)
