"""The database of scenes, batches, picks and labels. All SQL is in this package."""
