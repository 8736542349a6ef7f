"""python -m rig.settings graphs MODEL | parse FILE: what vLLM's own code makes of a deployment."""

import json
import sys
from pathlib import Path
from unittest import mock

_SHOWN = (
    "tensor_parallel_size",
    "nnodes",
    "node_rank",
    "headless",
    "master_addr",
    "speculative_config",
    "additional_config",
)


def graphs(model):
    """Prints the rows of the decode graphs that it captures by default, by architecture and drafts."""
    from vllm.config import CompilationConfig, CUDAGraphMode
    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms import current_platform

    with mock.patch.dict(sys.modules, {name: mock.MagicMock() for name in ("vllm._C", "vllm._C_stable_libtorch")}):
        from vllm.platforms.cuda import CudaPlatformBase as cuda  # its libraries need a driver
    found = {}
    for drafts in range(8):
        ngram = {"method": "ngram", "num_speculative_tokens": drafts, "prompt_lookup_max": 1} if drafts else None
        config = EngineArgs(
            model,
            speculative_config=ngram,
            max_num_seqs=1024,
            max_num_batched_tokens=8192,
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
        ).create_engine_config()
        config.model_config.enforce_eager = False
        for arch, blackwell in (("sm_103a", True), ("sm_90a", False)):
            config.compilation_config = CompilationConfig(cudagraph_mode=CUDAGraphMode.FULL_AND_PIECEWISE)
            with (
                mock.patch.object(cuda, "is_device_capability_family", return_value=blackwell),
                mock.patch.object(
                    type(current_platform), "get_cudagraph_capture_defaults", cuda().get_cudagraph_capture_defaults
                ),
            ):
                config._set_cudagraph_sizes()
            rows = [count * (drafts + 1) for count in config.compilation_config.decode_cudagraph_capture_request_sizes]
            found[f"{arch} {drafts}"] = [each for each in rows if each <= 64]
    print(json.dumps(found))


def parse(path):
    """Prints the settings of each command line in the file."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    serving = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(serving.add_subparsers(dest="subparser"))
    engine, found = EngineArgs.add_cli_args(FlexibleArgumentParser()), []
    for words in json.loads(Path(path).read_text()):
        arguments = (serving if words[0] == "serve" else engine).parse_args(words)
        if words[0] == "serve":
            ServeSubcommand().validate(arguments)
        found.append({name: getattr(arguments, name, None) for name in _SHOWN})
    print(json.dumps(found))


if __name__ == "__main__":
    {"graphs": graphs, "parse": parse}[sys.argv[1]](*sys.argv[2:])
