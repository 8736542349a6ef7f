"""The estimated time: a model of the whole GPU, run over the emulator's trace. docs/timing.md describes it."""
