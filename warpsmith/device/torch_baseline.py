"""The contract's own torch code under torch.compile, in a CUDA graph over the same rotating buffers."""

import types
from collections.abc import Callable

import torch

from warpsmith.device.rotation import Rotation

NAME = "torch.compile"


def capture(rotation: Rotation) -> Callable[[], None]:
    if not torch.cuda.is_available():
        raise RuntimeError("this build of torch has no CUDA")
    workload = rotation.workload
    copies = [
        {
            name: buffer.view(_device_bytes(symbols[name], buffer.size_bytes))
            for name, buffer in workload.buffers.items()
        }
        for symbols in map(rotation.symbols, range(rotation.count))
    ]
    torch.compiler.reset()  # or many shapes would reach its limit on recompiling, and run eagerly
    step = torch.compile(
        lambda tensors: workload.contract.torch_step(workload.case, tensors), dynamic=False, fullgraph=True
    )
    stream, graph = torch.cuda.ExternalStream(int(rotation.device.stream)), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        for _ in range(2):
            step(copies[0])
    with torch.cuda.graph(graph, stream=stream):
        for tensors in copies:
            step(tensors)

    def replay() -> None:
        with torch.cuda.stream(stream):
            graph.replay()

    return replay


def _device_bytes(address: int, size: int) -> torch.Tensor:
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
