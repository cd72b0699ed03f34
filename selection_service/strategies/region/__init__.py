"""Selects images, boxes or regions from the output of a detector (ReAL, Laielli et al.)."""
