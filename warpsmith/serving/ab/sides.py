"""What the user's word for a side means: a saved result, an address, a launch command, or a named backend."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from warpsmith.connections import read_key
from warpsmith.errors import InputError, unknown
from warpsmith.serving.ab.endpoint import Endpoint, is_address
from warpsmith.serving.ab.facts import SPECULATIVE
from warpsmith.serving.ab.launcher import BACKENDS, Command, Launch
from warpsmith.serving.ab.options import LoadOptions, Preset, ServerOptions
from warpsmith.serving.ab.runner import Side
from warpsmith.targets.registry import default_model


def is_saved(text: str) -> bool:
    with contextlib.suppress(OSError):  # too long for a path
        return not is_address(text) and (Path(text).is_file() or (text.lower().endswith(".json") and " -" not in text))
    return False


def live_side(
    role: str, text: str, server: ServerOptions, load: LoadOptions, facts: Mapping[str, Any], quality_prompts: int
) -> Side:
    """A named backend goes by its name, and any other side by its role."""
    endpoint = Endpoint(text, read_key(server.key_env), server.model, server.timeout)
    name, command = (role, None) if is_address(text) else _command(role, text, server.serve, load.defaults)
    launch = Launch(command, server.host, server.start_timeout) if command else None
    return Side(name, endpoint, launch, facts, tuple(server.bench_arguments), quality_prompts, server.strict_plugin)


def _command(role: str, text: str, serve: str | None, preset: Preset) -> tuple[str, Command]:
    if (name := text.strip().lower()) not in BACKENDS:
        if len(text.split()) == 1:
            raise InputError(f"{unknown('side', text, BACKENDS)} (or give an http:// address, a command or a file)")
        return role, Command(text)
    if not serve:
        raise InputError(f"{name} needs the line that starts your server: --serve 'vllm serve MODEL -tp 16 ...'")
    command = Command(serve).merged(BACKENDS[name], "--additional-config")
    if preset.drafts:
        synthetic = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": preset.acceptance_length}
        drafter = command.json_flag(*SPECULATIVE) or dict(default_model().speculative_config)
        wanted = drafter | {"num_speculative_tokens": preset.drafts, **synthetic}
        command = command.merged(wanted, *SPECULATIVE)
    return name, command
