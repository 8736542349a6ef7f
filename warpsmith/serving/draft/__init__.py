"""Tuning speculative decoding."""
