"""What stands in the place of kernel.py until a target has one: a launcher with its parameters, and no launch."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from warpsmith.contracts.contract import Contract

MARK = "# There is no kernel yet."
_TYPES = {"int": "cutlass.Int32", "float": "cutlass.Float32", "bool": "cutlass.Boolean"}


def is_skeleton(kernel: str) -> bool:
    return kernel.startswith(MARK) and kernel.endswith("\n    pass\n") and "cute.kernel" not in kernel


def skeleton(contract: "Contract") -> str:
    cases = contract.cases
    buffers = {each.name: each for case in cases for each in contract.buffers(case)}
    scalars = contract.signature(cases[0])[1]
    parameters = [
        f"{name}: cute.Tensor" if each.is_judged else f"{name}: cute.Pointer" for name, each in buffers.items()
    ]
    parameters += [f"{name}: {_TYPES[kind]}" for name, kind in scalars.items()]
    listed = "".join(f"    {each},\n" for each in (*parameters, "cfg: cutlass.Constexpr", "stream"))
    return f"{MARK}\nimport cutlass\nimport cutlass.cute as cute\n\n\n@cute.jit\ndef launch(\n{listed}):\n    pass\n"
