"""Other people's kernels, imported from vLLM's own environment and recorded there as bundles. None is copied."""
