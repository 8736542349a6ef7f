"""The device code outside the kernels' own files that has synchronization or addresses of its own.

The mutation benchmarks change each such module under one target, whose cases take its paths.
"""

from warpsmith.targets.library import Library, installed_device_code

_LIBRARY, _K3 = "warpsmith.kernels", "warpsmith.models.kimi_k3.device"
OWNERS = {
    f"{_LIBRARY}.reduction": "attn_res",
    f"{_K3}.mixture": "attn_res",
    f"{_LIBRARY}.gemm": "projection",
    f"{_LIBRARY}.pipeline": "projection",
    f"{_K3}.residual": "oproj_allreduce",
    **{f"{_K3}.mla_{name}": "mla_decode" for name in ("splits", "query", "attention", "softmax", "widened", "output")},
}


def owned_by(target: str) -> dict[str, str]:
    """The sources, by module."""
    return {module: installed_device_code()[module] for module, owner in OWNERS.items() if owner == target}


def owner_of_file(name: str) -> str | None:
    return next((owner for module, owner in OWNERS.items() if name == f"{module.rpartition('.')[2]}.py"), None)


def with_own_lines() -> Library:
    """In this version their PTX names their own lines and not the calling one, so each barrier is a mutant apart."""
    return Library({module: installed_device_code()[module].replace("@at_call_site\n", "\n") for module in OWNERS})
