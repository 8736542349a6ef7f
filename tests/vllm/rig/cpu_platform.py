"""vLLM's CPU platform without its compiled extension, which the CUDA wheel lacks. Triton is interpreted."""

import os

from torch import library
from vllm.platforms.cpu import CpuPlatform

library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
library.impl("_C::init_cpu_memory_env", "default", lambda nodes: None)


class Platform(CpuPlatform):
    import_kernels = register_triton_kernel_overrides = classmethod(lambda cls: None)

    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return "rig.stand_ins.LatentAttention"

    @classmethod
    def check_and_update_config(cls, config):
        super().check_and_update_config(config)
        config.compilation_config.custom_ops = ["none"]
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = os.environ.get("RIG_WORKERS", "fork")  # spawn imports vLLM anew
