"""Targets, candidates and their spaces, and the registry of the models that bring them."""
