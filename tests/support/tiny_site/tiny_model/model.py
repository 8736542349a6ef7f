from tiny_model.shapes import LAYERS
from warpsmith.targets.model import Model, StepEntry

MODEL = Model("tiny", "Tiny", "tiny_model", step=[StepEntry("tiny_gate", "2x256", LAYERS)], step_setting="two requests")
