from typing import ClassVar

from tiny_model.shapes import HIDDEN
from warpsmith.export.runtime import deployment
from warpsmith.export.runtime.config import ModelConfig


class TinyConfig(ModelConfig):
    hidden_size: int = HIDDEN


class Deployment(deployment.Deployment):
    TITLE: ClassVar = "Tiny"
    ARCHITECTURES: ClassVar = ("TinyForCausalLM",)
    TARGETS: ClassVar = ("tiny_gate",)

    model: TinyConfig

    def variants(self, target):
        return [{"rows": rows, "hidden": self.model.hidden_size} for rows in self.rows]
