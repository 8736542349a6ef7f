"""Chooses kernels for a deployment, checks every variant, and packs them into a wheel."""
