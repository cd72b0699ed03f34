"""Writers for batches, exported labels and predictions."""
