from tiny_model.shapes import LAYERS
from warpsmith.evaluators.step.plan import Call, Part, Plan, Shared
from warpsmith.evaluators.timing.tape import Assumed
from warpsmith.targets.target import find_target


def expert_counts(setting):
    return [0]


def plan(setting, experts, chosen):
    [case] = (each for each in find_target("tiny_gate").contract.cases if each.name == "2x256")
    parts = [Part("layer", [Call("tiny_gate", case)]), Part("head", [Shared("head", Assumed(8 << 20))])]
    return Plan(parts, ["layer"] * LAYERS + ["head"])


def baseline(target, case):
    return None
