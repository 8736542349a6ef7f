"""python -m rig.generate OPTIONS.json: generates forced tokens in real vLLM, and writes result.json beside it."""

import json
import sys
from pathlib import Path

import torch
from vllm import LLM, SamplingParams
from vllm.forward_context import get_forward_context

PROMPTS = [[5, 9, 77, 31, 100], [8, 2, 64], [90, 41, 13, 13, 7, 55], [3, 4]]


class Recorder:
    """Mixed into each worker. It notes each step's kind by vLLM's own metadata, and what we launched in it."""

    def record_steps(self):
        model, self.steps = self.get_model(), []
        launches = model.dispatcher.launches if hasattr(model, "dispatcher") else {}

        def note(_module, _arguments, options, _output):
            metadata = get_forward_context().attn_metadata["model.layers.0.self_attn"]
            kinds = {kind: getattr(metadata, f"num_{kind}") for kind in ("prefills", "decodes", "spec_decodes")}
            self.steps.append({**kinds, "rows": len(options["positions"]), "launches": dict(launches)})
            launches.clear()

        launches.clear()
        model.register_forward_hook(note, with_kwargs=True)

    def recorded(self):
        model = self.get_model()
        classes = {type(module).__module__.split(".")[0] for module in model.modules()}
        return {"steps": self.steps, "packages": sorted(classes), "outcomes": getattr(model, "outcomes", None)}


def generate(llm, prompts, tokens):
    """The lengths differ, so the batch shrinks, and the fourth prompt joins it on the way.

    The log-probabilities are from before the forcing.
    """
    forced = [
        SamplingParams(
            allowed_token_ids=[20 + i], max_tokens=tokens - i, logprobs=-1, ignore_eos=True, detokenize=False
        )
        for i in range(len(prompts))
    ]
    requests = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], forced, use_tqdm=False)
    return [[step[token].logprob for token in sorted(step)] for each in requests for step in each.outputs[0].logprobs]


def start(options):
    # Where the CPU has these instructions, vLLM overrides the state's dtype, as it does not on a GPU.
    torch.cpu._is_avx512_bf16_supported = lambda: False
    defaults = {
        "load_format": "random",
        "skip_tokenizer_init": True,
        "enforce_eager": True,
        "max_model_len": 64,
        "max_num_seqs": 3,
        "max_num_batched_tokens": 64,
        "max_logprobs": -1,
        "enable_prefix_caching": False,
        "kv_cache_memory_bytes": 128 << 20,
        "worker_extension_cls": "rig.generate.Recorder",
    }
    return LLM(**defaults | options)


def main():
    path = Path(sys.argv[1])
    engine = start(json.loads(path.read_text()))
    engine.collective_rpc("record_steps")
    logprobs = generate(engine, PROMPTS, 6)
    path.with_name("result.json").write_text(
        json.dumps({"logprobs": logprobs, "ranks": engine.collective_rpc("recorded")})
    )


if __name__ == "__main__":
    main()
