"""Turns one selection request into picks."""
