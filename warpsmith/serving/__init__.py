"""Export to vLLM, the plugin that runs there, and the comparison of two kernel sets."""
