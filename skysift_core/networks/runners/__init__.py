"""Inference paths for each network."""
