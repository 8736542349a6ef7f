"""The run store: a git commit for each candidate, and a ledger of what became of it."""
