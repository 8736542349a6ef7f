"""A double of the CUDA driver, backed by the emulator: a GB300 with a tiny L2 and a clock that counts instructions.

FAKE_CUDA_FAULT makes it misbehave as a GPU can where the emulator does not: illegal, hang, wrong,
stale_graph or crash. FAKE_CUDA_CARD gives it another number of SMs and another name.
"""

import ctypes
import mmap
import os
import random
import time
from dataclasses import replace

import numpy as np
from cuda.bindings import driver

from warpsmith.bundle.format import Bundle, Launch
from warpsmith.emulator.launches import load_program
from warpsmith.emulator.machine import Machine, buffer_address
from warpsmith.hardware import GPUS

L2_BYTES, GPUS_IN_NODE, GPCS = 1 << 15, 2, (20, 20, 20, 20, 20, 18, 18, 14, 2)
_Result = driver.CUresult
_SMS, _NAME = os.environ.get("FAKE_CUDA_CARD", "152 Emulated GB300").split(" ", 1)


class Failure(Exception):
    pass


def probe_us(bundle):
    [launch] = bundle.launches
    count, span = (int.from_bytes(each, "little") for each in launch.parameters[2:])
    return (1 if launch.pdl else 2) + launch.grid[0] / 1e3 + count * (span / 2e3 if launch.kernel == "spin" else 0.01)


class FakeDriver:
    def __init__(self):
        self.fault = os.environ.get("FAKE_CUDA_FAULT", "")
        self.bundles, self.memory, self.events, self.replayed = {}, [], {}, []
        self.shared_limits = {}
        self.capture = None
        self.now_us = 0.0
        self.noise = random.Random(0)

    def bytes_at(self, address, size):
        data, offset = self.memory[(int(address) >> 40) - 1], int(address) & (1 << 40) - 1
        if offset + size > data.size:
            raise Failure(_Result.CUDA_ERROR_INVALID_VALUE)
        return data[offset : offset + size]

    def execute(self, bundles):
        if self.fault == "hang":
            time.sleep(600)
        if self.fault == "crash":
            os.abort()
        if bundles and "spin" in bundles[0].resources:  # the kit's probes would take hours
            self.now_us += sum(map(probe_us, bundles))
            return
        machine = Machine(GPUS["gb300"], sources={})
        for data in self.memory:
            machine.add_buffer("", data)
        for bundle in bundles:
            machine.enqueue(replace(bundle, ptx=bundle.ptx.replace("pmevent 0;", "")), {})  # a GPU knows that one
        if any(f.severity != "advisory" for f in machine.run()) or self.fault == "illegal":
            raise Failure(_Result.CUDA_ERROR_ILLEGAL_ADDRESS)
        self.now_us += (2 * len(bundles) + machine.instructions / 1000) * self.noise.uniform(0.99, 1.01)

    def cuDeviceGetAttribute(self, attribute, device):
        answers = {"MAJOR": 10, "MINOR": 3, "MULTIPROCESSOR_COUNT": int(_SMS), "L2_CACHE_SIZE": L2_BYTES}
        return next(value for name, value in answers.items() if attribute.name.endswith(name))

    def cuMemAlloc(self, size):
        if size < 1 << 30:
            self.memory.append(np.full(size, 0xAB, np.uint8))
        else:  # a cache that is mostly gaps
            self.memory.append(np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | 0x4000), np.uint8))
        return driver.CUdeviceptr(buffer_address(len(self.memory) - 1))

    def cuMemFree(self, address):
        self.memory[(int(address) >> 40) - 1] = np.zeros(0, np.uint8)

    def cuMemcpyHtoDAsync(self, to, source, size, stream):
        ctypes.memmove(self.bytes_at(to, size).ctypes.data, source, size)

    def cuMemcpyDtoHAsync(self, to, source, size, stream):
        data = self.bytes_at(source, size) ^ np.uint8(0x10 * (self.fault == "wrong"))
        ctypes.memmove(to, data.ctypes.data, size)

    def cuMemcpyDtoDAsync(self, to, source, size, stream):
        self.bytes_at(to, size)[:] = self.bytes_at(source, size)

    def cuModuleLoadData(self, cubin):
        assert cubin.startswith(b"\x7fELF") and self.capture is None
        return cubin

    def cuModuleGetFunction(self, module, name):
        return module, name.decode()

    def cuFuncSetAttribute(self, function, attribute, value):
        if attribute.name.endswith("MAX_DYNAMIC_SHARED_SIZE_BYTES"):
            self.shared_limits[function] = value

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        bundle, kernel = self.bundles[function[0]], function[1]
        if config.sharedMemBytes > self.shared_limits.get(function, 48 << 10):
            raise Failure(_Result.CUDA_ERROR_INVALID_VALUE)
        sizes = load_program(bundle.ptx, kernel).parameter_sizes
        pointers = (ctypes.c_void_p * len(sizes)).from_address(parameters) if sizes else ()
        attributes = {a.id.name.removeprefix("CU_LAUNCH_ATTRIBUTE_"): a.value for a in config.attrs[: config.numAttrs]}
        cluster = attributes["CLUSTER_DIMENSION"].clusterDim if "CLUSTER_DIMENSION" in attributes else None
        pdl = attributes.get("PROGRAMMATIC_STREAM_SERIALIZATION")
        carveout = attributes.get("PREFERRED_SHARED_MEMORY_CARVEOUT")
        launch = Launch(
            kernel,
            (config.gridDimX, config.gridDimY, config.gridDimZ),
            (config.blockDimX, config.blockDimY, config.blockDimZ),
            (cluster.x, cluster.y, cluster.z) if cluster else (1, 1, 1),
            config.sharedMemBytes,
            bool(pdl and pdl.programmaticStreamSerializationAllowed),
            False,
            tuple(ctypes.string_at(pointer, size) for pointer, size in zip(pointers, sizes, strict=True)),
            carveout_percent=carveout and carveout.sharedMemCarveout,
        )
        work = replace(bundle, launches=(launch,))
        self.execute([work]) if self.capture is None else self.capture.append(work)

    def cuOccupancyMaxActiveClusters(self, function, config):
        return sum(sms // config.gridDimX for sms in GPCS)

    def cuStreamBeginCapture(self, stream, mode):
        self.capture = []

    def cuStreamEndCapture(self, stream):
        graph, self.capture = self.capture, None
        return graph

    def cuGraphInstantiate(self, graph, flags):
        return graph[:-1] if self.fault == "stale_graph" else graph

    def cuGraphLaunch(self, graph, stream):
        self.replayed.append(graph)
        self.execute(graph)

    def cuEventRecord(self, event, stream):
        self.events[event] = self.now_us

    def cuEventElapsedTime(self, start, end):
        return (self.events[end] - self.events[start]) / 1e3


_CONSTANT = {
    "cuDeviceGetCount": GPUS_IN_NODE,
    "cuInit": None,
    "cuDeviceTotalMem": 280 << 30,
    "cuDeviceGet": 0,
    "cuDeviceGetName": _NAME.encode() + b"\0",
    "cuDriverGetVersion": 13000,
    "cuDevicePrimaryCtxRetain": 1,
    "cuCtxSetCurrent": None,
    "cuStreamCreate": driver.CUstream(7),
    "cuStreamSynchronize": None,
    "cuStreamWaitEvent": None,
    "cuEventSynchronize": None,
    "cuGraphDestroy": None,
    "cuGraphExecDestroy": None,
}


def install(patch):
    if "RANK" in os.environ:
        from fake_ranks import FakeRank

        fake = FakeRank(patch)
    else:
        fake = FakeDriver()

    def as_binding(function):
        def call(*arguments):
            try:
                result = function(*arguments)
            except Failure as failure:
                return (failure.args[0],)
            return (_Result.CUDA_SUCCESS,) if result is None else (_Result.CUDA_SUCCESS, result)

        return call

    functions = {name: lambda *_, value=value: value for name, value in _CONSTANT.items()}
    functions |= {name: getattr(fake, name) for name in dir(fake) if name.startswith("cu")}
    functions["cuEventCreate"] = lambda flags: object()
    for name, function in functions.items():
        assert hasattr(driver, name), name
        patch(driver, name, as_binding(function))

    # The emulator cannot run a cubin, so remember the PTX that each came with.
    read = Bundle.from_bytes

    def remember(data):
        bundle = read(data)
        fake.bundles[bundle.cubin] = bundle
        return bundle

    patch(Bundle, "from_bytes", remember)
    return fake
