"""A bundle's formulas give what the launcher's own host code gives when it runs natively."""

import random

import cutlass
import cutlass.cute as cute
import pytest
from cutlass import Boolean, Float32, Float64, Int32, Int64, Uint32

from warpsmith.bundle.format import BundleError, launch_to_json, launches_from_json
from warpsmith.bundle.host_trace import traced_launches
from warpsmith.bundle.recorder import Recorder, pointer
from warpsmith.kernels.tma import prefetch_map, row_major_map


@cute.kernel
def keep(out, source, values: tuple):
    prefetch_map(source)
    for index in cutlass.range_constexpr(len(values)):
        cute.make_tensor(out, cute.make_layout(32))[index] = Float32(values[index])


@cute.jit
def launch(x, out, n: Int32, wide: Int64, scale: Float32, flag: Boolean, stream):
    whole = n * 3 - 7, wide // 5, wide % 7, (wide << 3) ^ 5, wide >> 2, Uint32(n) // 3, cutlass.min(n, 40), Int32(wide)
    real = scale * 1.5 + Float32(n), 1.0 / scale, Float64(scale) / 3.0, Int32(scale * 100.0), -scale
    chosen = Int32(cutlass.select_(flag, n, n + 1)), scale > 0.5, flag
    keep(out + wide * 4, row_major_map(x + 64, n, 64, 8), (*whole, *real, *chosen)).launch(
        grid=(cute.ceil_div(n, 8) * 2, cutlass.max(n // 100, 1), 1), block=(32, 1, 1), cluster=(2, 1, 1), stream=stream
    )


def arguments(x, out, n, wide, scale, flag):
    return [pointer("bfloat16", x), pointer("float32", out), Int32(n), Int64(wide), Float32(scale), Boolean(flag)]


@pytest.fixture(scope="module")
def compiled():
    recorder = Recorder(launch, arguments(16, 16, 1, 1, 1.0, True), "sm_103a")
    return recorder, traced_launches(recorder, ["x", "out", "n", "wide", "scale", "flag", 0], {"x", "out"})


def test_formulas_agree_with_the_host_code(compiled):
    (recorder, launches), rng = compiled, random.Random(0)
    [stored] = launches_from_json(list(map(launch_to_json, launches)))
    for _ in range(200):
        values = {"x": 16 * rng.getrandbits(42), "out": 16 * rng.getrandbits(42), "n": int(2 ** rng.uniform(0, 13))}
        values |= {"wide": rng.randint(-(2**30), 2**30), "scale": rng.uniform(-4, 4), "flag": rng.random() < 0.5}
        assert [stored.bind(values)] == recorder.record(arguments(**values)), values
    assert ("x", 128) in [
        (at.symbol, at.addend) for at in stored.relocations
    ]  # a tensor map's address needs no formula


@pytest.mark.parametrize(
    ("change", "message"), [({"n": 0}, "grid.x is 0"), ({"n": 1 << 30}, "grid"), ({"n": 0.5}, "arithmetic fails")]
)
def test_a_call_that_gives_no_valid_launch_is_refused(compiled, change, message):
    with pytest.raises(BundleError, match=message):
        compiled[1][0].bind({"x": 16, "out": 16, "n": 8, "wide": 1, "scale": 1.0, "flag": False} | change)


@pytest.mark.parametrize("change", [{"operation": "exec"}, {"operands": []}, {"operands": ["a b"]}, {"bits": 1 << 40}])
def test_a_bad_formula_is_refused(compiled, change):
    fields = launch_to_json(compiled[1][0])
    with pytest.raises(BundleError):
        launches_from_json([fields | {"formulas": [fields["formulas"][0] | change]}])
