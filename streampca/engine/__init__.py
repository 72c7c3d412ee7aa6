"""Running jobs: the plan, the two passes, their executors and their checkpoints."""
