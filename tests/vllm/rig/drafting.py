"""As rig.specialized, with a DSpark drafter. The tokens are sampled, and OPTIONS.json lists each batch's requests.

vLLM's speculator, its specialized drafter class and its Triton samplers run as they are. Torch stands in for the
drafter's CUDA ops, and its Markov steps take vLLM's plain loop.
"""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton.language as tl
from vllm import SamplingParams, _custom_ops
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.models.kimi_k3.nvidia import dspark_mla, model
from vllm.models.kimi_k3.nvidia.specialized_decode.drafter import attention, comm, linears, markov
from vllm.models.kimi_k3.nvidia.specialized_decode.drafter import model as drafter
from vllm.plugins import load_general_plugins
from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils

from rig import generate, specialized, stand_ins

PRECISION = os.environ.get("RIG_DRAFT_PRECISION")


def decode_config(config):
    drafter.register()
    return specialized.decode_config(config)


def rms_norm(out, x, weights, eps):
    out.copy_(torch.rms_norm(x.float(), x.shape[-1:], eps=eps) * weights[:, None])


def rotate(positions, keys, _others, size, rotations, is_neox):
    keys.copy_(RotaryEmbedding.forward_static(positions, keys.float(), None, size, size, rotations, is_neox)[0])


def remember_context(latents, ropes, attentions, slots, _page, _page_stride, _stride, scales, _dtype):
    for layer, (latent, rope) in enumerate(zip(latents.float(), ropes.float(), strict=True)):
        scale = 1 if scales is None else scales[layer]
        stand_ins.remember(latent / scale, rope / scale, attentions[layer].kv_cache, slots[layer])


def remember_drafts(attention_, absorbed, query_rope, latent, rope, positions, _rotations, slots):
    rotations, scale = attention_.rotary_emb.cos_sin_cache, attention_._k_scale_float
    query_rope, rope = query_rope.clone(), rope.clone()
    for each in (query_rope, rope):
        rotate(positions, each, None, each.shape[-1], rotations, False)
    stand_ins.remember(latent.float() / scale, rope.flatten(1).float() / scale, attention_.kv_cache, slots)
    query = torch.cat([absorbed, query_rope], -1)
    return query.to(torch.float8_e4m3fn).to(query) if PRECISION == "fp8 queries" else query


def with_cache_scales(drafter_, prepare=dspark_mla.K3DSparkModel._build_fused_context_kv_metadata):
    prepare(drafter_)
    drafter_._context_kv_scales = torch.linspace(0.5, 1.5, len(drafter_.layers), dtype=torch.float32)
    for layer, scale in zip(drafter_.layers, drafter_._context_kv_scales.tolist(), strict=True):
        layer.self_attn._k_scale_float = scale


def workspace(*wanted):
    return [torch.empty(shape, dtype=dtype) for shape, dtype in wanted]


def attention_residual(*arguments, **options):
    return SimpleNamespace(**vars(specialized.attention_residual(*arguments, **options)), bind_aux=lambda: None)


def gemm(weight):
    return SimpleNamespace(weight=weight, n=len(weight), run=lambda x, out: torch.mm(x, weight.T, out=out))


model.specialized_decode_config = decode_config
specialized.decode.PreparedAttnRes = SimpleNamespace(for_target=attention_residual)
dspark_mla.K3DSparkAttention._decode_concat_cache = remember_drafts
_custom_ops.rms_norm, _custom_ops.rotary_embedding = rms_norm, rotate
_custom_ops.concat_and_cache_mla_grouped = remember_context
dspark_mla.current_workspace_manager = lambda: SimpleNamespace(get_simultaneous=workspace)
dspark_mla.K3DSparkModel._get_context_kv_cache_ptrs = lambda _, attentions: attentions
dspark_mla.K3DSparkModel._has_uniform_block_layout = lambda *_: True
stand_ins.LatentAttention.supports_non_causal = classmethod(lambda _: True)
stand_ins.LatentAttention.get_supported_kernel_block_sizes = staticmethod(lambda *_, **__: [32, 64])  # as FlashInfer's
stand_ins.LatentAttention.get_builder_cls().supports_non_causal_multi_token_decode = True
rejection_sampler_utils.tldevice = SimpleNamespace(log1p=lambda x: tl.log(1 + x))  # the interpreter has no libdevice
linears.DraftGemm, comm.build = gemm, lambda *_: None
attention.draft_forward_mqa, markov.sample_sequential = lambda *_: None, lambda *_: False


def miswire():
    """Our kernels get other seeds than vLLM's, and a layer's two norms in each other's place."""
    load_general_plugins()
    from warpsmith_vllm.models.kimi_k3.vllm.exchanges import Exchanges

    def call(self, seam, target, dims, tensors, *mailboxes, right=Exchanges.call, **scalars):
        if "seeds" in tensors:
            tensors = tensors | {"seeds": tensors["seeds"] + 1}
        if "mlp_norm" in tensors:
            tensors = tensors | {"mlp_norm": tensors["next_norm"], "next_norm": tensors["mlp_norm"]}
        return right(self, seam, target, dims, tensors, *mailboxes, **scalars)

    Exchanges.call = call


class Recorder:
    """Mixed into each worker. It notes what each draft step proposed, and a part of its hidden states."""

    def record_drafts(self):
        speculator, self.drafts, self.hidden = self.model_runner.speculator, [], []
        speculator.model.model.register_forward_hook(lambda *call: self.hidden.extend(call[-1][:, ::16].tolist()))
        propose = speculator.propose

        def noted(*arguments, **options):
            self.drafts.append((tokens := propose(*arguments, **options)).tolist())
            return tokens

        speculator.propose = noted
        self.recorded()

    def recorded(self):
        """Since the last call; and of the drafter's caches, the first entry of each page in use."""
        target = self.get_model()
        launches = target.dispatcher.launches if hasattr(target, "dispatcher") else {}
        result = {"drafts": self.drafts, "launches": dict(launches), "outcomes": getattr(target, "outcomes", None)}
        result["hidden"], self.drafts, self.hidden = self.hidden, [], []
        launches.clear()
        caches = [layer.self_attn.kv_cache for layer in self.model_runner.speculator.model.model.layers]
        first_entries = torch.stack([cache[:, 0].float() for cache in caches])
        result["first entries"] = first_entries[first_entries.any(2)].tolist()
        return result


def main():
    path = Path(sys.argv[1])
    options = json.loads(path.read_text())
    batches, results = options.pop("batches"), []
    if PRECISION != "bf16 cache":
        dspark_mla.K3DSparkAttention.bind_kv_cache = specialized.bind_fp8_cache
        dspark_mla.K3DSparkModel._build_fused_context_kv_metadata = with_cache_scales
    if os.environ.get("RIG_MISWIRED"):
        miswire()
    engine = generate.start(options | {"worker_extension_cls": "rig.drafting.Recorder"})
    engine.collective_rpc("record_drafts")
    for batch in batches:
        prompts = [{"prompt_token_ids": prompt} for prompt in generate.PROMPTS[: len(batch)]]
        asked = [SamplingParams(**each, ignore_eos=True, detokenize=False) for each in batch]
        tokens = [each.outputs[0].token_ids for each in engine.generate(prompts, asked, use_tqdm=False)]
        results.append({"tokens": tokens, "ranks": engine.collective_rpc("recorded")})
    path.with_name("result.json").write_text(json.dumps({"batches": results, "ranks": results[0]["ranks"]}))


if __name__ == "__main__":
    main()
