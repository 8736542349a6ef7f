"""What an export is built for, and what a model must say of the kernel variants that such a deployment calls.

A variant is one target's kernel, compiled for one set of dimensions. A seam is a place in vLLM where variants can take
the place of vLLM's own code, and a choice is one seam in one decode step.
"""

from abc import abstractmethod
from collections.abc import Collection, Iterable
from typing import Any, ClassVar, NamedTuple, TypeVar

import pydantic

from warpsmith.export.runtime.config import ModelConfig

MAX_ROWS = 64
_BLACKWELL_REQUESTS = (*range(1, 7), *range(8, 16, 2), *range(16, 48, 4), *range(48, MAX_ROWS + 1, 8))
_HOPPER_ROWS = (1, 2, 4, *range(8, MAX_ROWS + 1, 8))
Dims = dict[str, int]


class DecodeStep(NamedTuple):
    """One token for each request, or as many as a speculative verify has."""

    requests: int
    tokens: int = 1

    @property
    def rows(self) -> int:
        return self.requests * self.tokens


class DeploymentRecord(pydantic.BaseModel, frozen=True, extra="forbid"):
    """As a manifest stores it. It can be read where the model is not installed."""

    gpu: str
    arch: str
    sms: int | None = None
    """That its kernels were compiled for. The first format did not say."""
    tp: pydantic.PositiveInt
    drafts: int = pydantic.Field(ge=0, le=7)
    rows: tuple[int, ...]
    model: Any

    def steps(self) -> list[DecodeStep]:
        verified = self.drafts + 1
        whole = [rows for rows in self.rows if self.drafts and rows % verified == 0]
        return [*map(DecodeStep, self.rows), *(DecodeStep(rows // verified, verified) for rows in whole)]


class Deployment(DeploymentRecord, frozen=True):
    """A model's deployment.py defines a subclass of this name, in which `model` has the type of its ModelConfig."""

    TITLE: ClassVar[str]
    ARCHITECTURES: ClassVar[tuple[str, ...]]
    """As vLLM names them."""
    TARGETS: ClassVar[tuple[str, ...]]
    """Those that have a seam."""
    STEP_TARGETS: ClassVar[tuple[str, ...]] = ()
    """Those whose times add up to a decode step, for `warpsmith draft`."""

    @classmethod
    def config_class(cls) -> type[ModelConfig]:
        annotation = cls.model_fields["model"].annotation
        assert isinstance(annotation, type) and issubclass(annotation, ModelConfig)
        return annotation

    @abstractmethod
    def variants(self, target: str) -> list[Dims]:
        """Every set of dimensions that the server calls the target with."""

    def variants_among(self, target: str, exported: Collection[str]) -> list[Dims]:
        """Without those whose calls another of the `exported` targets takes."""
        return self.variants(target)

    def misfits(self, target: str) -> list[str]:
        """Where the model differs from what the target's contract describes."""
        return []

    @classmethod
    def default_targets(cls) -> list[str]:
        return list(cls.TARGETS)

    def fitting_targets(self) -> tuple[list[str], str]:
        """The default ones that this deployment can use, and why any are left out."""
        return self.default_targets(), ""

    def runs_under(self, backend: str, target: str) -> bool:
        """Whether that decode backend of vLLM, `stock` or `latency_specialized`, has a seam for the target."""
        return True

    def companions(self, targets: Iterable[str]) -> list[str]:
        """The other targets that these cannot run without."""
        return []

    def seams_of(self, targets: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(targets))

    def steps_of(self, seam: str) -> list[DecodeStep]:
        """Those in which the seam has a choice."""
        return self.steps()

    def rows_of(self, seam: str, step: DecodeStep) -> tuple[int, ...]:
        """The row counts of the variants that a choice launches. A drafter's are not those of the step."""
        return (step.rows,)

    def launches(self, seam: str, target: str) -> bool:
        return seam == target

    def is_collective(self, seam: str) -> bool:
        """Its kernels wait for those of the other ranks."""
        return False

    def choice_name(self, seam: str, step: DecodeStep) -> str:
        """The plugin uses all the variants under one name, or none of them."""
        return f"{seam}:{step.requests}x{step.tokens}"


ModelDeployment = TypeVar("ModelDeployment", bound=Deployment, covariant=True)


def default_rows(drafts: int, arch: str) -> tuple[int, ...]:
    """Of the decode graphs that vLLM captures by default, and pads each step to.

    On Blackwell it counts them in requests. On Hopper it rounds row counts up to whole requests, and with speculation
    adds the same numbers of requests.
    """
    tokens = drafts + 1
    requests = (
        _BLACKWELL_REQUESTS if arch.startswith("sm_10") else (*_HOPPER_ROWS, *(-(-n // tokens) for n in _HOPPER_ROWS))
    )
    return tuple(sorted({count * tokens for count in requests if count * tokens <= MAX_ROWS}))
