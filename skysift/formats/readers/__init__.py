"""Readers that convert label files to the `Labels` messages of the selection API."""
