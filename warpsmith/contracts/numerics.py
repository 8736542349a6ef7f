"""The numerical gate: against float64, within bounds that a faithful version's own errors set.

An error has two parts. Rounding the result costs each element its own ulp. What went wrong before that is shared by
a row or head, since a sum that cancels keeps the error of its large terms. Each element is bounded by the two, and
so are the RMS and the bias, which show what no single element can: a rounding too many, or a truncation.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from warpsmith.contracts.spec import Write

ERROR_MULTIPLE = 4
USUAL_MULTIPLE = 6  # standard deviations of an error whose size the contract states
SUM_NOISE = 2**-12
"""Of a row's mean magnitude: what any order of FP32 sums may cost, also on tensor cores, which truncate."""
ROUNDING_VARIANCE = 1.3
"""Of the faithful version's. A second rounding makes it 2, and a truncation 4."""
_NEAR_TIE = 1 / 32  # of an ulp
_LONG_ROW = 512  # elements, which make statistics of their own
_MANY_ROWS = 32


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
        errors = _Errors(got, exact, faithful.value.expand_as(got), ignored)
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

    def __init__(self, got: torch.Tensor, truth: Write, faithful: torch.Tensor, ignored: torch.Tensor | None) -> None:
        dtype, shape = got.dtype, (-1, math.prod(got.shape[max(0, got.ndim - truth.group_dims) :]))
        work, self._wide = torch.float64 if dtype == torch.float64 else torch.float32, dtype.itemsize >= 4
        kernel, exact, rounded = got.double(), truth.value.expand_as(got).double(), faithful.to(dtype).double()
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
        self._usual = torch.zeros(1, 1, dtype=work)
        if truth.sensitivity is not None:
            usual = truth.sensitivity.expand_as(got).abs().nan_to_num(0, 0)
            self._usual = (usual if ignored is None else usual.masked_fill(ignored, 0)).reshape(shape).to(work)
        by_chance = USUAL_MULTIPLE * self._usual.amax(1, keepdim=True)
        shared = torch.maximum(ERROR_MULTIPLE * self._most_inner, by_chance)
        self.bound = (shared + self._noise).add(self._ulp, alpha=self._own_ulps)
        self.bound.clamp_(max=ERROR_MULTIPLE * self._faithful.abs().amax(1, keepdim=True) + by_chance)
        self.bound.clamp_(min=self._ulp)
        self.ratio = self._error.abs().div_(self.bound).nan_to_num_(nan=torch.inf, posinf=torch.inf)

    def statistical_problem(self) -> tuple[float, str] | None:
        """Errors count in steps of an element's ulp and its row's inner error, so that every row has its say."""
        counts, most = self._counts.clamp(min=1), self._most_inner.clamp(min=torch.finfo().tiny)
        inner_norm = most * (self._inner / most).norm(dim=1, keepdim=True)
        usual_norm = self._usual.norm(dim=1, keepdim=True, dtype=torch.float64).to(most.dtype)  # squares may underflow
        inner_rms = torch.maximum(inner_norm, usual_norm) / counts.sqrt()[:, None]
        step, away = (inner_rms + self._noise).add(self._ulp, alpha=max(1, self._own_ulps)), self._exact.sign()
        if not self._wide:  # the slightest error may tip every tie the same way, and the mean of two inputs has many
            away.masked_fill_((self._exact / self._ulp).frac_().abs_().sub_(0.5).abs_() < _NEAR_TIE, 0)
        kernel, faithful = self._error / step, self._faithful / step
        squares = (each.norm(dim=1).square() for each in (kernel, faithful, self._inner / step))
        sums = (torch.linalg.vecdot(each, away) for each in (kernel, faithful))
        rows = _Sums(*(x.double() for x in (self._counts, *squares, *sums, (self._ulp / step * away.abs()).sum(1))))
        whole = _Sums(*(each.sum(0, keepdim=True) for each in rows))
        # How far the mean may be off by chance. At worst a row's inner errors all come from one rounding.
        noisy = max(1, int((rows.inner > 0).sum()))
        spread = (whole.inner / whole.elements / noisy).sqrt()
        if noisy >= _MANY_ROWS and not self._wide:  # then the rows themselves show it
            spread = spread.clamp(
                max=1.5 * (rows.bias - rows.elements * whole.bias / whole.elements).norm() / whole.elements
            )
        long = _Sums(*(each[self._counts >= _LONG_ROW] for each in rows))
        return self._beyond(whole, noisy, spread, "") or self._beyond(
            long, 1, (long.inner / long.elements).sqrt(), " in one row"
        )

    def _beyond(self, sums: "_Sums", rows: int, spread: torch.Tensor, where: str) -> tuple[float, str] | None:
        if not sums.elements.any():
            return None
        mean = _Sums(*(each / sums.elements for each in sums))
        # In FP32 nothing tells a rounding too many from another order of sums, and tensor cores truncate.
        multiple, slack = (2 * ERROR_MULTIPLE, 0.5) if self._wide else (1.5 + 2.5 / math.sqrt(rows), 0.02)
        most_square = ROUNDING_VARIANCE * mean.own_square + (multiple**2 - ROUNDING_VARIANCE) * mean.inner + slack
        most_square += 8 / sums.elements + 0.5 / sums.elements.sqrt()
        steady = 1 + multiple * mean.inner.sqrt() if self._wide else 0.1 * mean.ulps + ERROR_MULTIPLE * spread
        most_bias = mean.own_bias.abs() + steady + 2 / sums.elements.sqrt()
        if (excess := mean.bias.abs() / most_bias).max() > 1:
            bias = float(mean.bias[at := int(excess.argmax())])
            return float(excess[at]), (
                f"is biased {'towards' if bias < 0 else 'away from'} zero{where}, by {abs(bias):.2f} rounding steps "
                f"where {float(most_bias[at]):.2f} is allowed; round to nearest"
            )
        if (excess := (mean.square / most_square).sqrt()).max() > 1:
            at = int(excess.argmax())
            rms, own, most = (float(each[at].sqrt()) for each in (mean.square, mean.own_square, most_square))
            return float(excess[at]), (
                f"has an RMS error{where} of {rms:.2f} rounding steps, where a faithful kernel has {own:.2f} and "
                f"{most:.2f} is allowed; it rounds or approximates where the contract does not"
            )
        return None


class _Sums(NamedTuple):
    """Over each row, or over all. The `own` ones are the faithful version's."""

    elements: torch.Tensor
    square: torch.Tensor
    own_square: torch.Tensor
    inner: torch.Tensor
    bias: torch.Tensor
    own_bias: torch.Tensor
    ulps: torch.Tensor


def _ulp(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Of `dtype` at each float64 value. A kernel may flush subnormals, so there it is the smallest normal."""
    info = torch.finfo(dtype)
    power_of_two = (value.contiguous().view(torch.int64) & 0x7FF << 52).view(torch.float64)
    return power_of_two.mul_(info.eps).clamp_(min=min(info.tiny, max(info.tiny * info.eps, torch.finfo().tiny)))
