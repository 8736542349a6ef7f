"""Optuna studies over the spaces of targets."""
