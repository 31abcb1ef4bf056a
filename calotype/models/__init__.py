"""Model families. Each has a planner, which needs no torch, and its mathematics, which runs on the workers."""
