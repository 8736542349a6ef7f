"""What the virtual GPU answers when it is asked about itself."""

from warpsmith import hardware
from warpsmith.hardware import Gpu

DRIVER_VERSION = 13040


def name_of(model: Gpu) -> str:
    return f"NVIDIA {model.name.upper()} (emulated)"


def memory_bytes(model: Gpu) -> int:
    return {(9, 0): 80, (10, 0): 180, (10, 3): 280}[model.capability] << 30


def attributes_of(model: Gpu) -> dict[str, int]:
    """By the names of CUdevice_attribute, without their prefix."""
    major, minor = model.capability
    supported = ["CONCURRENT_KERNELS", "UNIFIED_ADDRESSING", "COOPERATIVE_LAUNCH", "CLUSTER_LAUNCH", "GPU_OVERLAP"]
    supported += ["TENSOR_MAP_ACCESS_SUPPORTED", "STREAM_PRIORITIES_SUPPORTED", "MEMORY_POOLS_SUPPORTED", "ECC_ENABLED"]
    absent = ["INTEGRATED", "MULTI_GPU_BOARD", "MULTICAST_SUPPORTED", "MANAGED_MEMORY", "CAN_MAP_HOST_MEMORY"]
    absent += ["COMPUTE_MODE", "KERNEL_EXEC_TIMEOUT", "PCI_BUS_ID", "PCI_DEVICE_ID", "PCI_DOMAIN_ID"]
    bus_bits = 8192 if major > 9 else 5120
    return {
        **dict.fromkeys(supported, 1),
        **dict.fromkeys(absent, 0),
        **dict(zip(("MAX_BLOCK_DIM_X", "MAX_BLOCK_DIM_Y", "MAX_BLOCK_DIM_Z"), (1024, 1024, 64), strict=True)),
        **dict(zip(("MAX_GRID_DIM_X", "MAX_GRID_DIM_Y", "MAX_GRID_DIM_Z"), (2**31 - 1, 65535, 65535), strict=True)),
        "COMPUTE_CAPABILITY_MAJOR": major,
        "COMPUTE_CAPABILITY_MINOR": minor,
        "MULTIPROCESSOR_COUNT": model.sms,
        "WARP_SIZE": 32,
        "MAX_THREADS_PER_BLOCK": 1024,
        "MAX_THREADS_PER_MULTIPROCESSOR": 2048,
        "MAX_BLOCKS_PER_MULTIPROCESSOR": 32,
        "MAX_REGISTERS_PER_BLOCK": hardware.REGISTERS_PER_SM,
        "MAX_REGISTERS_PER_MULTIPROCESSOR": hardware.REGISTERS_PER_SM,
        "MAX_SHARED_MEMORY_PER_BLOCK": 48 << 10,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": hardware.MAX_SHARED_PER_BLOCK,
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": hardware.SHARED_PER_SM,
        "RESERVED_SHARED_MEMORY_PER_BLOCK": 1024,
        "TOTAL_CONSTANT_MEMORY": 64 << 10,
        "L2_CACHE_SIZE": 253 << 19 if major > 9 else 50 << 20,
        "CLOCK_RATE": round(model.clock_ghz * 1e6),
        "GLOBAL_MEMORY_BUS_WIDTH": bus_bits,
        "MEMORY_CLOCK_RATE": round(model.peak_tb_s * 4e9 / bus_bits),
        "ASYNC_ENGINE_COUNT": 3,
    }
