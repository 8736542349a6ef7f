import json
import random

import pytest
from support.ptx import bundle

from warpsmith.bundle.format import Bundle, BundleError, launch_to_json, launches_from_json


def test_round_trip():
    assert Bundle.from_bytes(bundle("trap;").to_bytes()) == bundle("trap;")


def test_damage_is_refused_or_harmless():
    data, rng = bundle("trap;").to_bytes(), random.Random(0)
    for _ in range(500):
        at = rng.randrange(len(data))
        damaged = data[:at] if rng.random() < 0.2 else data[:at] + bytes([rng.randrange(256)]) + data[at + 1 :]
        try:
            assert Bundle.from_bytes(damaged) == bundle("trap;")
        except BundleError as error:
            assert "not a whole bundle" in str(error) or "size of" in str(error)


@pytest.mark.parametrize(
    "change",
    [
        {"grid": [0, 1, 1]},
        {"grid": [1, 1]},
        {"block": [1024, 2, 1]},
        {"shared_bytes": "4"},
        {"kernel": "../x"},
        {"parameters": ["zz"]},
        {"relocations": [{"parameter": 0, "offset": 4, "size": 8, "symbol": "a"}]},
        {"relocations": [{"parameter": -1, "offset": 0, "size": 8, "symbol": "a"}]},
    ],
)
def test_a_bad_launch_is_refused(change):
    good = json.loads(json.dumps(launch_to_json(bundle("trap;").launches[0])))
    assert launches_from_json([good]) == bundle("trap;").launches
    with pytest.raises(BundleError):
        launches_from_json([good | change])
