"""A demonstration of the active-learning loop on synthetic scenes."""
