"""The trainer: turns a label snapshot into an evaluated model version."""
