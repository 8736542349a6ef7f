"""All that the plugin asks of the GPU: load, launch on torch's stream, share memory, capture and time."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from warpsmith.bundle.format import Bundle
from warpsmith.device.driver import Launcher

Result = TypeVar("Result")


class Card:
    def __init__(self) -> None:
        self._launcher = Launcher(str(self.arch()))
        self._handles: list[object] = []

    @staticmethod
    def arch() -> str | None:
        if not torch.cuda.is_available() or torch.version.hip:
            return None
        return "sm_{}{}a".format(*torch.cuda.get_device_capability())

    @staticmethod
    def product() -> tuple[str, int]:
        """Its name, and how many SMs it has."""
        properties = torch.cuda.get_device_properties(torch.cuda.current_device())
        return properties.name, properties.multi_processor_count

    def load(self, bundle: Bundle) -> None:
        self._launcher.load(bundle)

    def launch(self, bundle: Bundle, tensors: Mapping[str, torch.Tensor], scalars: Mapping[str, int]) -> None:
        addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
        self._launcher.launch_on(torch.cuda.current_stream().cuda_stream, bundle, {**addresses, **scalars})

    def symmetric(self, words: int, group: Any) -> tuple[torch.Tensor, list[int], int]:
        """This rank's int32 memory, its address on each rank, and its multicast address or 0. All ranks call it."""
        import torch.distributed._symmetric_memory as memory

        own = memory.empty(words, dtype=torch.int32, device=torch.device("cuda", torch.cuda.current_device()))
        self._handles.append(handle := memory.rendezvous(own, group))
        return own, list(handle.buffer_ptrs), int(handle.multicast_ptr or 0)

    def capture(self, work: Callable[[], Result]) -> Callable[[], Result]:
        """The function that replays `work` as a CUDA graph, and gives its tensors."""
        work()  # vLLM compiles some of its kernels at their first call
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = work()

        def replay() -> Result:
            graph.replay()
            return result

        return replay

    def time_us(self, replay: Callable[[], object]) -> float:
        """With a cold L2. The fill that evicts it also keeps the GPU busy while the host queues the graph."""
        l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.zeros(2 * l2_bytes, dtype=torch.uint8, device="cuda")
        start.record()
        replay()
        end.record()
        end.synchronize()
        return 1e3 * float(start.elapsed_time(end))

    def release(self) -> None:
        """Hands the check's memory back, before vLLM sizes its cache by what is free."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
