"""Benchmarks of speed (docs/performance.md) and of label efficiency (docs/results.md)."""
