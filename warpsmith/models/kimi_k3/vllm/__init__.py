"""Where Kimi K3's kernels go into vLLM. An export carries this package, and vLLM calls `register`."""

from warpsmith.export.runtime import take_over

ARCHITECTURE = "KimiLinearForCausalLM"


def register() -> None:
    take_over(ARCHITECTURE, f"{__name__}.model:KimiK3", _deployment_class)


def _deployment_class() -> type:
    from warpsmith.models.kimi_k3.deployment import Deployment

    return Deployment
