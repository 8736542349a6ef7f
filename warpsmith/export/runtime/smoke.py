"""Starts vLLM with dummy weights and the plugin on, decodes, and checks that no kernel was found wrong.

python -m warpsmith_vllm.serving.plugin.smoke --model MODEL --tensor-parallel-size 8 [other vLLM options]
"""

import math
import sys
from typing import Any

from warpsmith.export.runtime import FAULTS, KEY


class Reporter:
    """Mixed into each of vLLM's workers."""

    def warpsmith_report(self: Any) -> tuple[dict[str, tuple[bool, str, str]], dict[str, int]]:
        model = self.get_model()
        model = model.get_language_model() if hasattr(model, "get_language_model") else model
        if not hasattr(model, "dispatcher"):
            return {}, {}
        return {name: tuple(outcome) for name, outcome in model.outcomes.items()}, dict(model.dispatcher.launches)


def main() -> int:
    from vllm import LLM, EngineArgs, SamplingParams
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(description=__doc__))
    parser.set_defaults(load_format="dummy", skip_tokenizer_init=True)
    arguments = EngineArgs.from_cli_args(parser.parse_args())
    arguments.additional_config = {KEY: {}, **arguments.additional_config}
    arguments.worker_extension_cls = f"{__package__}.smoke.Reporter"
    llm = LLM.from_engine_args(arguments)

    sampling = SamplingParams(temperature=0, max_tokens=4, logprobs=1, ignore_eos=True, detokenize=False)
    problems = []
    for batch in (1, 2, 8):
        for request in llm.generate([{"prompt_token_ids": [3 + i, 5, 7]} for i in range(batch)], sampling):
            if not math.isfinite(request.outputs[0].cumulative_logprob):
                problems.append(f"a log-probability is not finite at batch {batch}")
    ranks = llm.collective_rpc("warpsmith_report")
    outcomes, launches = ranks[0]
    problems += [f"{name}: {reason}: {detail}" for name, (_, reason, detail) in outcomes.items() if reason in FAULTS]
    if not outcomes:
        problems.append("vLLM did not load the plugin; if VLLM_PLUGINS is set, add warpsmith to it")
    if any(used for used, _, _ in outcomes.values()) and not all(count for _, count in ranks):
        problems.append("kernels are active, but a rank launched none")
    print("\n".join(dict.fromkeys(problems)) or f"passed; launched or captured: {launches or 'nothing, as none won'}")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
