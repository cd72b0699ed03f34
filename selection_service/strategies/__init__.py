"""Selection strategies: pure functions on arrays, listed in `registry`."""
