"""What every start of vLLM imports."""

import gc

import vllm.entrypoints.llm
import vllm.models.kimi_k3.nvidia.model
import vllm.plugins
import vllm.v1.engine.core
import vllm.v1.executor.multiproc_executor
import vllm.v1.worker.cpu_worker

from rig import stand_ins  # noqa: F401

assert not vllm.plugins.plugins_loaded
gc.freeze()
