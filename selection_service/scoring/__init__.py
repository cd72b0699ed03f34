"""Runs inference over pool tiles, and caches the outputs."""
