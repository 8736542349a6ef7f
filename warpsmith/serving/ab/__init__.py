"""A/B comparisons of two deployments."""
