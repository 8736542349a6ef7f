"""What is measured on running servers: comparisons, draft tuning and cost."""
