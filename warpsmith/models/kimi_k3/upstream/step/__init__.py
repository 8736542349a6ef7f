"""Runs vLLM's own decode code on the virtual GPU, for its launches to be timed. It needs vLLM's environment."""
