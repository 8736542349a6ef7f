"""Targets: a folder each, with kernel.py, contract.py and space.toml."""
