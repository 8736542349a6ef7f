"""Activation functions of FP32 scalars or vectors, by approximate instructions."""

import cutlass.cute as cute

from warpsmith.kernels.arithmetic import Floats, fast_exp
from warpsmith.kernels.tracing import at_call_site


@at_call_site
def sigmoid(x: Floats) -> Floats:
    """By ex2 and rcp, which keep their relative precision near 0. One tanh.approx would not."""
    return cute.math.rcp(1.0 + fast_exp(-x), approx=True, ftz=True)


@at_call_site
def silu(x: Floats) -> Floats:
    """x sigmoid(x)."""
    return x * sigmoid(x)
