"""The optimization loop, and the two proposers that drive it: a live model, or a replayed series of patches."""
