"""Runs bundles on a real GPU. Imports only the standard library, numpy, torch and cuda-bindings."""
