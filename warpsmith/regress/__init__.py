"""Sets two kernel sets side by side."""
