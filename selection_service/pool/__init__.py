"""Determines which tiles are selectable."""
