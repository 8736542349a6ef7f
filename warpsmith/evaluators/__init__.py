"""The gates, in order, and the verdict that they add up to."""
