"""Makes Triton's interpreter round as a GPU does, and spares it work that changes no result."""

from dataclasses import replace
from types import SimpleNamespace

import torch
import triton.language as tl
from triton.runtime import interpreter
from vllm.models.kimi_k3.nvidia.ops.third_party.kda import fused_recurrent

# The interpreter patches `tl` at each launch, which a name bound at import misses.
for name in ("exp", "log"):
    setattr(fused_recurrent, name, lambda x, name=name: getattr(tl, name)(x))


def _convert_float(values, source, target, rounding, inexact=interpreter._convert_float):
    """The interpreter's own conversions of BF16 truncate, and garble subnormals. A GPU's do neither."""
    if (source, target) == (tl.bfloat16, tl.float32):
        return values.astype("uint32") << 16
    if (source, target) == (tl.float32, tl.bfloat16):
        return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
    return inexact(values, source, target, rounding)


def _patch_language_once(function, patch=interpreter._patch_lang, patched=set()):  # noqa: B006
    """Once a launch. The interpreter does it again at each call of a device function, such as `tl.sum`."""
    if function.__module__ in patched:
        return None
    patched.add(function.__module__)
    scope = patch(function)
    return SimpleNamespace(restore=lambda: (patched.clear(), scope.restore()))


class _WholeHeads:
    """A KDA kernel with one program for each head. A program takes the interpreter as long whatever its tile."""

    def __init__(self, kernel):
        self._kernel = kernel

    def __getitem__(self, grid):
        def launch(**arguments):
            tiles = -(-arguments["V"] // arguments["BV"])
            self._kernel[grid[0] // tiles, *grid[1:]](**arguments | {"BV": arguments["V"]})

        return launch


interpreter._convert_float, interpreter._patch_lang = _convert_float, _patch_language_once
# It computes each integer sum and product again in 64 bits, for an assertion that only a debug build makes.
interpreter.interpreter_builder.options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
for name in ("fused_recurrent_kda_fwd_kernel", "fused_recurrent_kda_packed_decode_kernel"):
    setattr(fused_recurrent, name, _WholeHeads(getattr(fused_recurrent, name)))
