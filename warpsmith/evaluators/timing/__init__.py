"""The estimated time: a model of one SM, run over the emulator's trace. docs/timing.md describes it."""
