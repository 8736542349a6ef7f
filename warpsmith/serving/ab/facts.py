"""Finds out what a deployment is, from its pages and its launch command."""

import contextlib
import json
import math
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from warpsmith.export.runtime import FAULTS
from warpsmith.files import digest, read_text
from warpsmith.serving.ab.endpoint import Endpoint, ServerFault
from warpsmith.serving.ab.launcher import Command
from warpsmith.serving.ab.results import Facts
from warpsmith.serving.ab.scrape import Scrape

SPECULATIVE, COMPILATION = ("--speculative-config", "-sc"), ("--compilation-config", "-cc")
_PARALLEL = {"tensor": "-tp", "pipeline": "-pp", "data": "-dp"}
_SPECULATION = ("method", "model", "num_speculative_tokens", "rejection_sample_method", "draft_sample_method")


def gather(endpoint: Endpoint, command: Command | None, scrape: Scrape | None, told: Mapping[str, Any]) -> Facts:
    """What the user `told` comes first, then the server's own word, then the command's."""
    model = endpoint.model
    found = {"vllm": endpoint.vllm_version, "model": model.get("root") or model["id"]}
    found["context"] = model.get("max_model_len")
    if scrape:
        found |= {
            "kv_cache": scrape.cache.get("cache_dtype"),
            "drafts": len(scrape.counts.accepted) if scrape.counts else 0,
        }
    config = endpoint.json("/server_info?config_format=json").get("vllm_config") if endpoint.vllm_version else None
    sources = [
        _from_command(command, str(found["model"])) if command else {},
        _from_config(config) if isinstance(config, dict) else {},
        found,
        told,
    ]
    facts = Facts.model_validate({key: value for each in sources for key, value in each.items() if value is not None})
    facts.settings = {key: value for each in sources for key, value in each.get("settings", {}).items() if value}
    if scrape and "enable_prefix_caching" in scrape.cache:
        facts.settings["enable_prefix_caching"] = scrape.cache["enable_prefix_caching"]
    return facts


def with_real_acceptance(command: Command) -> Command | None:
    """None if it has that already."""
    speculation = command.json_flag(*SPECULATIVE)
    real = {
        key: value for key, value in speculation.items() if value != "synthetic" and not key.startswith("synthetic_")
    }
    return command.replaced(real, SPECULATIVE[0]) if speculation.get("rejection_sample_method") == "synthetic" else None


def active_plugin(command: Command, log: Path, *, strict: bool = False) -> str | None:
    """vLLM ignores a setting that no plugin takes, and would then be measured against itself."""
    if command.json_flag("--additional-config").get("warpsmith", False) is False:
        return None
    text = log.read_text(errors="replace")
    if not (export := re.search(r"warpsmith export (\w+)", text)):
        raise ServerFault(
            f"the server started without warpsmith's plugin: {log} has no word of it. Install an export beside vLLM. "
            "If they are set, $VLLM_PLUGINS must name warpsmith, and $VLLM_LOGGING_LEVEL must let INFO through"
        )
    if strict and (fault := re.search(rf"\w+ is off, ({'|'.join(FAULTS)}).*", text)):
        raise ServerFault(f"the plugin's start-up check found a fault, in {log}: {fault[0][:500]}")
    active = sorted(
        f"{seam}:{rows.split()[0]}"
        for seam, listed in set(re.findall(r"(\w+) is ACTIVE, .*?: rows (.*)", text))
        for rows in listed.split(", ")
    )
    if not active:
        raise ServerFault(f"warpsmith's plugin is loaded, but none of its kernels is active; {log} says why")
    return f"export {export[1]}: {', '.join(active)}"


def gpu_count(command: Command) -> int | None:
    """Of a `vllm serve` that has all its settings on the line."""
    if "serve" not in command.words or command.flag("--config"):
        return None
    sizes = [command.flag(f"--{kind}-parallel-size", short) or "1" for kind, short in _PARALLEL.items()]
    return math.prod(map(int, sizes)) if all(size.isdecimal() and int(size) for size in sizes) else None


def _from_command(command: Command, model: str) -> dict[str, Any]:
    speculation, (weights, config) = command.json_flag(*SPECULATIVE), _checkpoint(model, command.flag("--revision"))
    dtype = command.flag("--dtype") or config.get("dtype") or config.get("torch_dtype")
    quantization = command.flag("--quantization", "-q") or config.get("quantization_config", {}).get("quant_method")
    settings = {
        "speculative_config": speculation,
        "additional_config": command.json_flag("--additional-config"),
        "compilation_config": command.json_flag(*COMPILATION),
    }
    return {
        "weights": weights or command.flag("--revision"),
        "gpu": _local_gpu(),
        "gpus": gpu_count(command),
        "precision": " ".join(filter(None, [dtype, quantization])) or None,
        "settings": settings,
        **_of_speculation(speculation),
    }


def _from_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """A server has this page only under VLLM_SERVER_DEV_MODE."""
    model, parallel, speculation = (config.get(f"{name}_config") or {} for name in ("model", "parallel", "speculative"))
    return {
        "weights": model.get("revision"),
        "gpus": math.prod(parallel.get(f"{kind}_parallel_size", 1) for kind in _PARALLEL),
        "precision": " ".join(filter(None, [model.get("dtype"), model.get("quantization")])).removeprefix("torch."),
        "settings": {
            "speculative_config": {key: speculation[key] for key in _SPECULATION if key in speculation},
            "additional_config": config.get("additional_config"),
        },
        **_of_speculation(speculation),
    }


def _of_speculation(speculation: Mapping[str, Any]) -> dict[str, Any]:
    if not speculation:
        return {}
    synthetic = speculation.get("rejection_sample_method") == "synthetic"
    return {"drafts": speculation.get("num_speculative_tokens"), "acceptance": "synthetic" if synthetic else "real"}


def _checkpoint(model: str, revision: str | None) -> tuple[str | None, dict[str, Any]]:
    """The version of weights that lie on this machine, and their config.json."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        if not (folder := Path(model)).is_dir():
            if not isinstance(cached := try_to_load_from_cache(model, "config.json", revision=revision), str):
                return None, {}
            folder = Path(cached).parent
        text = read_text(folder / "config.json")
        if folder.parent.name == "snapshots":
            return folder.name, dict(json.loads(text))
        samples = []
        for shard in sorted(folder.glob("*.safetensors")):
            with shard.open("rb") as file:
                file.seek(shard.stat().st_size // 2)
                samples += [shard.name, file.read(1 << 16)]
        return f"sampled hash {digest(text, *samples)[:16]}", dict(json.loads(text))
    return None, {}


def _local_gpu() -> str | None:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        lines = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout.splitlines()
        return "; ".join(sorted(set(lines))) or None
    return None
