"""Runs a user's CUDA program with no GPU, for `warpsmith check` and `pytest --warpsmith`. See docs/check.md."""
