"""Studies: comparing strategies by running the active-learning loop against ground truth."""
