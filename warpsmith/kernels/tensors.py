"""Tensors over a launcher's pointers, and pointers into them for `load` and `store`."""

import math

import cutlass.cute as cute
from cutlass import Int64
from cutlass.cute import Pointer, Tensor

from warpsmith.kernels.tracing import Index, at_call_site


@at_call_site
def view(pointer: Pointer, shape: tuple[int, ...], *strides: Int64 | int) -> Tensor:
    """A row-major tensor. Its first modes have `strides`, if any are given, and the others are dense."""
    dense = (math.prod(shape[mode + 1 :]) for mode in range(len(strides), len(shape)))
    return cute.make_tensor(pointer, cute.make_layout(shape, stride=(*strides, *dense)))


@at_call_site
def at(tensor: Tensor, *coordinate: Index) -> Pointer:
    """The address of one element. Only a mode whose stride is an Int64 costs 64-bit arithmetic."""
    pointer = tensor.iterator
    for index, stride in zip(coordinate, tensor.stride, strict=True):
        pointer += index * stride
    return pointer
