"""A whole decode step, from one token to the next: ours beside upstream's."""
