"""What the compiler is asked for one candidate on one case."""

from warpsmith.bundle.compiler import Request
from warpsmith.bundle.format import Bundle
from warpsmith.contracts.contract import Contract
from warpsmith.contracts.layouts import layouts
from warpsmith.contracts.spec import Case
from warpsmith.hardware import Gpu
from warpsmith.targets.candidate import Candidate
from warpsmith.targets.space import Config
from warpsmith.targets.upstream import UpstreamKernel

OWN = "own"  # a chain's parameter with this value keeps the one that its step is tuned to


def compile_request(gpu: Gpu, contract: Contract, case: Case, candidate: Candidate, config: Config) -> Request:
    buffers, scalars = contract.signature(case)
    constants = {"sms": gpu.sms, "arch": gpu.arch, **case.dims, **config}
    for name, value in _step_constants(gpu, contract, case, candidate).items():
        if constants.get(name, OWN) == OWN:
            constants[name] = value
    if isinstance(candidate, UpstreamKernel):  # it compiles its kernels for the strides that it meets
        scalars, constants = (
            {name: kind for name, kind in scalars.items() if name not in case.scalars},
            {**constants, **case.scalars},
        )
    buffers |= {name: kind for name, (kind, _) in candidate.library.dropped_buffers({*buffers, *scalars}).items()}
    modules = candidate.library.for_compiler(candidate.kernel)
    return Request(candidate.kernel, gpu.arch, buffers, scalars, constants, modules, layouts(contract, case))


def with_current_names(bundle: Bundle, contract: Contract, case: Case, candidate: Candidate) -> Bundle:
    """A stored kernel may know a scratch buffer by a name that its contract has since changed."""
    if not candidate.library.renamed:
        return bundle
    buffers, scalars = contract.signature(case)
    dropped = candidate.library.dropped_buffers({*buffers, *scalars})
    return bundle.with_symbols_renamed({name: now for name, (_, now) in dropped.items() if now})


def _step_constants(gpu: Gpu, contract: Contract, case: Case, candidate: Candidate) -> Config:
    constants: Config = {}
    for step, (target, dims) in contract.parts(case).items():
        config = candidate.of_step(target).config(gpu.name, dims["rows"], dims)
        constants |= {f"{step}_{name}": value for name, value in {**dims, **config}.items()}
    return constants
