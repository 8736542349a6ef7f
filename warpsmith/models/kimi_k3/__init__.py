"""Kimi K3: its shapes, maths, decode step, targets, upstream baselines and vLLM seams."""
