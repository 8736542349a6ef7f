"""Exports any target as a torch operator, or as a solution. `matching`, `calling` and `registration` travel with it."""
