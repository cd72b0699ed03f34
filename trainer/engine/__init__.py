"""The training loop, checkpoints and metrics that both tasks share."""
