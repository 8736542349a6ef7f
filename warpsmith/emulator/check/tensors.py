"""Makes CPU tensors pass for CUDA ones. A tensor is on the virtual GPU if its storage is."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from warpsmith.emulator.check.gpu import VirtualGpu
from warpsmith.emulator.check.memory import allocation_of
from warpsmith.emulator.check.operations import adopt, placing, tensors_in

GPU = torch.device("cuda", 0)
_DL_CUDA = 2  # DLDeviceType
_Tensor: Any = torch.Tensor
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DlTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int),
        ("device_id", ctypes.c_int),
        ("rank_type_shape_and_strides", ctypes.c_char * 24),
        ("byte_offset", ctypes.c_uint64),
    )


def is_gpu(device: Any) -> bool:
    """Of anything that torch takes for a device."""
    found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if found.type == "cuda" and found.index:
        raise RuntimeError("CUDA error: invalid device ordinal; the emulated machine has one GPU")
    return found.type == "cuda"


class AsCuda(TorchFunctionMode):
    def __init__(self, gpu: VirtualGpu) -> None:
        super().__init__()
        self._gpu = gpu
        self._for_any: dict[Any, Callable[..., Any]] = {
            _Tensor.to: self._to,
            _Tensor.cuda: lambda tensor, device=None, non_blocking=False, **more: self._to(
                tensor, GPU if device is None else device, non_blocking=non_blocking, **more
            ),
            _Tensor.cpu: lambda tensor, **more: self._to(tensor, "cpu", **more),
            _Tensor.type_as: self._to,
            _Tensor.pin_memory: lambda tensor, *_: tensor.clone(),
        }
        self._for_resident: dict[Any, Callable[..., Any]] = {
            _Tensor.device.__get__: lambda _: GPU,
            _Tensor.is_cuda.__get__: lambda _: True,
            _Tensor.is_cpu.__get__: lambda _: False,
            _Tensor.get_device: lambda _: 0,
            _Tensor.data_ptr: self.address,
            _Tensor.record_stream: lambda *_: None,
            _Tensor.tolist: lambda tensor: self._to(tensor, "cpu").tolist(),
            _Tensor.numpy: self._numpy,
            _Tensor.__array__: lambda tensor, *_, **__: self._numpy(tensor),
            _Tensor.__repr__: lambda tensor, **_: f"{self._to(tensor.detach(), 'cpu')!r}"[:-1] + f", device='{GPU}')",
            _Tensor.__format__: lambda tensor, spec: format(self._to(tensor.detach(), "cpu"), spec),
            _Tensor.__reduce_ex__: lambda tensor, protocol: self._to(tensor, "cpu").__reduce_ex__(protocol),
            _Tensor.__deepcopy__: lambda tensor, _: tensor.detach().clone().requires_grad_(tensor.requires_grad),
            _Tensor.__dlpack_device__: lambda _: (_DL_CUDA, 0),
            _Tensor.__dlpack__: lambda tensor, max_version=None, **_: self.as_cuda(
                tensor, tensor.__dlpack__(max_version=max_version)
            ),
        }

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if special := self._for_any.get(func):
            return special(*args, **kwargs)
        if (special := self._for_resident.get(func)) and allocation_of(args[0]):
            return special(*args, **kwargs)
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        device = kwargs.get("device")
        if device is None and _device.CURRENT_DEVICE is not None and func in _device._device_constructors():
            device = _device.CURRENT_DEVICE
        if device is None or func is torch._C._nn._parse_to or not isinstance(device, str | int | torch.device):
            return func(*args, **kwargs)
        if isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket) and "aten" not in str(func):
            return func(*args, **kwargs)
        if func in (torch.as_tensor, torch.asarray) and isinstance(args[0], torch.Tensor):
            return self._to(args[0], device, kwargs.get("dtype"))
        to_gpu = is_gpu(device)
        func = torch.tensor if to_gpu and func is torch.as_tensor else func  # it would share an array's memory
        with placing(to_gpu):
            result = func(*args, **kwargs | {"device": "cpu" if to_gpu else device})
        for tensor in tensors_in(result) * to_gpu:
            adopt(tensor)
        return result

    def address(self, tensor: torch.Tensor) -> int:
        if not tensor.numel():
            return 0
        return (
            self._gpu.memory.address_of(tensor.untyped_storage()) + int(tensor.storage_offset()) * tensor.element_size()
        )

    def as_cuda(self, tensor: torch.Tensor, capsule: Any) -> Any:
        """Changes the tensor's DLPack capsule into that of a CUDA tensor."""
        name = _capsule_name(capsule)
        described = _DlTensor.from_address(_capsule_pointer(capsule, name) + 32 * name.endswith(b"versioned"))
        described.data, described.byte_offset = self.address(tensor), 0
        described.device_type, described.device_id = _DL_CUDA, 0
        return capsule

    def _to(self, tensor: torch.Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> torch.Tensor:
        other = args[0] if args else kwargs.get("other")
        if isinstance(other, torch.Tensor):
            args = (GPU if allocation_of(other) else other.device, other.dtype, *args[1:])
            kwargs.pop("other", None)
        elif isinstance(other, int):
            args = (torch.device("cuda", other), *args[1:])
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        resident = bool(allocation_of(tensor))
        to_gpu = resident if device is None else is_gpu(device)
        options: dict[str, Any] = {"non_blocking": non_blocking, "copy": copy or to_gpu != resident}
        with placing(to_gpu):
            return tensor.to(
                "cpu" if to_gpu else device, dtype, memory_format=layout or torch.preserve_format, **options
            )

    def _numpy(self, tensor: torch.Tensor, force: bool = False) -> Any:
        if not force:
            raise TypeError(f"can't convert {GPU} device type tensor to numpy. Use Tensor.cpu() first.")
        return self._to(tensor, "cpu").numpy(force=True)
