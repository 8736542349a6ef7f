import pytest

from warpsmith.errors import InputError
from warpsmith.targets.space import parse_space
from warpsmith.targets.target import find_target

GOOD = 'constraints = ["warps * rows <= 64"]\n\n[parameters.warps]\nvalues = [1, 2, 4]\ndefault = 1\n'


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("default", "defualt", "space.toml:5: unknown key 'defualt'; did you mean 'default'"),
        ("constraints", "constraint", "space.toml:1: .*did you mean 'constraints'"),
        ("default = 1", "default = true", "space.toml:5: the default of warps is not among"),
        ("[1, 2, 4]", "[]", "space.toml:4"),
        ("[1, 2, 4]", "[1, 2", "line 5"),
        ("warps *", "warp *", "space.toml:1: .*did you mean 'warps'"),
        ("<= 64", "< 64", "space.toml:1: the defaults break"),
        ("parameters.warps", "parameters.rows", "cannot name a parameter"),
        ("warps * rows", "9 ** 9 ** 9", "space.toml:1"),
        ("warps * rows", "__import__('os')", "space.toml:1"),
    ],
)
def test_a_mistake_is_named_with_its_line(old, new, message):
    with pytest.raises(InputError, match=message):
        parse_space(GOOD.replace(old, new), "space.toml", [{"rows": 64}])


def test_tuned_values_that_no_longer_hold_give_way_to_the_defaults():
    space = parse_space(GOOD, "space.toml", [{"rows": 64}])
    assert space.resolve({"warps": 4, "gone": 1}, {"rows": 8}) == {"warps": 4}
    assert space.resolve({"warps": 4}, {"rows": 32}) == space.resolve({"warps": 3}, {"rows": 1}) == {"warps": 1}


def test_files_as_windows_saves_them(target_folder):
    before = find_target(str(target_folder)).candidate()
    for file in target_folder.glob("*.*"):
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert find_target(str(target_folder)).candidate() == before
    (target_folder / "kernel.py").write_text(before.kernel, encoding="utf-16")
    with pytest.raises(InputError, match=r"kernel\.py:1: not UTF-8 text"):
        find_target(str(target_folder)).candidate()


def test_a_fault_in_a_contract_is_named_with_its_line(target_folder):
    (target_folder / "contract.py").write_text("import torch\ntorch.nothing\n")
    with pytest.raises(InputError, match=r"contract\.py:2: AttributeError"):
        find_target(str(target_folder)).candidate()


def test_constraints_are_parsed_only_as_the_space_is_read(monkeypatch):
    space = parse_space(GOOD, "space.toml", [{"rows": 64}])
    with monkeypatch.context() as patch:
        patch.delattr("ast.parse")  # which is not safe in the evaluator's threads
        broken = [space.broken_constraint({"warps": warps}, {"rows": 32}) for warps in (2, 4)]
    assert broken == [None, "warps * rows <= 64"]
