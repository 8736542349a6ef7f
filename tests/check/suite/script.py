"""python script.py safe|racy|wrong|unknown|killed"""

import os
import sys

import torch
from cuda.bindings import driver
from cutlass.cute.runtime import from_dlpack
from kernels import reverse

mode = sys.argv[1]
x = torch.randn(64, device="cuda")
y = torch.empty_like(x)
reverse(from_dlpack(x), from_dlpack(y), driver.CUstream(torch.cuda.current_stream().cuda_stream), mode != "racy")
if mode == "killed":
    os._exit(0)
if mode == "unknown":
    try:
        driver.cuMemAllocManaged(64, 1)
    except RuntimeError:
        print("carried on")
print(torch.cuda.get_device_name(), sys.argv[1:])
assert mode == "racy" or torch.equal(y, x if mode == "wrong" else x.flip(0))
