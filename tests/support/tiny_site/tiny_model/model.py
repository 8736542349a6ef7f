from warpsmith.targets.model import Model

MODEL = Model("tiny", "Tiny", "tiny_model")
