"""The numerical gate: against float64, within bounds that a faithful version's own errors set.

An error has two parts. Rounding the result costs each element its own ulp. What went wrong before that is shared by
a row or head, since a sum that cancels keeps the error of its large terms. Each element is bounded by the two, and
so are the RMS and the bias, which show what no single element can: a rounding too many, or a truncation.
"""

import math
from dataclasses import dataclass

import torch

from warpsmith.contracts.spec import Write

ERROR_MULTIPLE = 4
SUM_NOISE = 2**-12
"""Of a row's mean magnitude: what any order of FP32 sums may cost, also on tensor cores, which truncate."""
ROUNDING_VARIANCE = 1.3
"""Of the faithful version's. A second rounding makes it 2, and a truncation 4."""
_LONG_ROW = 1024  # elements, which make statistics of their own


@dataclass(frozen=True)
class Comparison:
    worst: float
    """The largest error, as a share of its bound. Above 1 fails."""
    problem: str | None = None


def compare(actual: torch.Tensor, exact: Write, faithful: Write, ignored: torch.Tensor | None = None) -> Comparison:
    """`actual` is the whole buffer. `faithful` is the same write, computed in the kernel's precision.

    `ignored` is True for those of the written elements that may be anything.
    """
    got = actual[exact.index]
    expected = exact.value.expand_as(got)
    if exact.mask is not None and not exact.mask.all():
        unwritten = ~exact.mask.view(*exact.mask.shape, *[1] * (got.ndim - exact.mask.ndim)).expand_as(got)
        ignored = unwritten if ignored is None else ignored | unwritten
    if not got.numel():
        return Comparison(0)
    if actual.dtype.is_floating_point:
        errors = _Errors(got, expected, faithful.value.expand_as(got), exact.group_dims, ignored)
        ratio, bound = errors.ratio.view(got.shape), errors.bound.view(got.shape)
    else:
        wrong = got != expected if ignored is None else (got != expected) & ~ignored
        errors, ratio, bound = None, torch.where(wrong, torch.inf, 0.0), torch.zeros(got.shape)
    if (worst := float(ratio.max())) <= 1:
        problem = errors and errors.statistical_problem()
        return Comparison(max(worst, problem[0]), f"{exact.buffer} {problem[1]}") if problem else Comparison(worst)
    at = tuple(int(i) for i in torch.unravel_index(ratio.argmax(), ratio.shape))
    return Comparison(
        worst,
        f"{exact.buffer}[{_place(actual, exact, at)}] is {float(got[at]):.6g}, expected {float(expected[at]):.6g} "
        f"within {float(bound[at]):.2g}; {int((ratio > 1).sum())} of {ratio.numel()} elements are out of bounds",
    )


def _place(actual: torch.Tensor, write: Write, at: tuple[int, ...]) -> str:
    """In the buffer, of an element of the write."""
    axes = torch.meshgrid(*map(torch.arange, actual.shape), indexing="ij") if actual.ndim else ()
    return ", ".join(str(int(axis[write.index][at])) for axis in axes)


class _Errors:
    """Of one write, with a row or head along the last of two dimensions."""

    def __init__(
        self, got: torch.Tensor, expected: torch.Tensor, faithful: torch.Tensor, group_dims: int,
        ignored: torch.Tensor | None,
    ) -> None:  # fmt: skip
        dtype, shape = got.dtype, (-1, math.prod(got.shape[max(0, got.ndim - group_dims) :]))
        work, self._wide = torch.float64 if dtype == torch.float64 else torch.float32, dtype.itemsize >= 4
        kernel, exact, rounded = got.double(), expected.double(), faithful.to(dtype).double()
        unrounded = rounded if faithful.dtype == dtype else faithful.double()
        if not math.isfinite(float(exact.sum())):  # such as the logarithm of an empty sum
            agreed = exact.isinf() & (kernel == exact)
            ignored = agreed if ignored is None else ignored | agreed
        if ignored is not None:
            kernel, exact, rounded, unrounded = (x.masked_fill(ignored, 0) for x in (kernel, exact, rounded, unrounded))
        live = None if ignored is None else (~ignored).reshape(shape).sum(1)
        kernel, exact, rounded, unrounded = (x.reshape(shape) for x in (kernel, exact, rounded, unrounded))
        self._counts = torch.full((len(exact),), shape[1]) if live is None else live
        self._exact, self._ulp = exact.to(work), _ulp(exact, dtype).to(work)
        self._error, self._faithful = (kernel - exact).to(work), (rounded - exact).to(work)

        # The faithful version's error before its last rounding. If it has made that itself, it is taken off again.
        if unrounded is rounded or torch.equal(rounded, unrounded):
            ulps = 1 if not self._wide and torch.equal(exact, exact.to(dtype).double()) else 0.5
            self._inner = self._faithful.abs().sub_(self._ulp, alpha=ulps).clamp_(min=0)
        else:
            self._inner = (unrounded - exact).to(work).abs_()
        # An FP32 result's last few operations each round as the result does.
        eps, self._own_ulps = torch.finfo(dtype).eps, ERROR_MULTIPLE if self._wide else 0.5
        mean = self._exact.abs().sum(1, keepdim=True) / self._counts.clamp(min=1)[:, None]
        self._noise = mean * (ERROR_MULTIPLE * eps if self._wide else min(SUM_NOISE, eps / 8))
        self._most_inner = self._inner.amax(1, keepdim=True)
        self.bound = (ERROR_MULTIPLE * self._most_inner + self._noise).add(self._ulp, alpha=self._own_ulps)
        self.bound.clamp_(max=ERROR_MULTIPLE * self._faithful.abs().amax(1, keepdim=True)).clamp_(min=self._ulp)
        self.ratio = self._error.abs().div_(self.bound).nan_to_num_(nan=torch.inf, posinf=torch.inf)

    def statistical_problem(self) -> tuple[float, str] | None:
        """Errors count in units of an element's ulp and its row's inner error, so that every row has its say."""
        counts, most = self._counts.clamp(min=1), self._most_inner.clamp(min=torch.finfo().tiny)
        inner_rms = most * (self._inner / most).norm(dim=1, keepdim=True) / counts.sqrt()[:, None]
        unit = (inner_rms + self._noise).add(self._ulp, alpha=max(1, self._own_ulps))
        kernel, faithful, inner, away = (
            self._error / unit,
            self._faithful / unit,
            self._inner / unit,
            self._exact.sign(),
        )
        by_row = torch.stack(
            [
                *(x.norm(dim=1).square() for x in (kernel, faithful, inner)),
                *(torch.linalg.vecdot(x, away) for x in (kernel, faithful)),
                counts,
            ]
        ).double()
        problem = self._beyond(by_row.sum(1, keepdim=True), max(1, int((by_row[2] > 0).sum())), "")
        return problem or self._beyond(by_row[:, counts >= _LONG_ROW], 1, " in one row")

    def _beyond(self, sums: torch.Tensor, rows: int, where: str) -> tuple[float, str] | None:
        """A row's inner errors may all come from one rounding, so only many `rows` pin their size down."""
        if not sums.numel():
            return None
        (square, own_square, inner_square, bias, own_bias), count = sums[:5] / sums[5], sums[5]
        # In FP32 nothing tells a rounding too many from another order of sums, and tensor cores truncate.
        multiple, slack = (2 * ERROR_MULTIPLE, 0.5) if self._wide else (1.5 + 2.5 / math.sqrt(rows), 0.02)
        chance = 8 / count + 0.5 / count.sqrt()
        allowed = ROUNDING_VARIANCE * own_square + (multiple**2 - ROUNDING_VARIANCE) * inner_square + slack + chance
        shared = inner_square.sqrt() * (multiple if self._wide else ERROR_MULTIPLE / math.sqrt(rows))
        most_bias = own_bias.abs() + shared + (1 if self._wide else 0.1) + 3 / count.sqrt()
        if (excess := bias.abs() / most_bias).max() > 1:
            at = int(excess.argmax())
            return float(excess[at]), (
                f"is biased {'towards' if bias[at] < 0 else 'away from'} zero{where}, by {abs(float(bias[at])):.2f} of "
                f"an element's rounding step where {float(most_bias[at]):.2f} is allowed; round to nearest"
            )
        if (excess := (square / allowed).sqrt()).max() > 1:
            at = int(excess.argmax())
            return float(excess[at]), (
                f"has an RMS error{where} of {float(square[at].sqrt()):.2f} rounding steps, where a faithful kernel "
                f"has {float(own_square[at].sqrt()):.2f} and {float(allowed[at].sqrt()):.2f} is allowed; "
                "it rounds or approximates where the contract does not"
            )
        return None


def _ulp(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Of `dtype` at each float64 value. A kernel may flush subnormals, so there it is the smallest normal."""
    info = torch.finfo(dtype)
    power_of_two = (value.contiguous().view(torch.int64) & 0x7FF << 52).view(torch.float64)
    return power_of_two.mul_(info.eps).clamp_(min=min(info.tiny, max(info.tiny * info.eps, torch.finfo().tiny)))
