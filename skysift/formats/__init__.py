"""Readers and writers for the file formats of labelling tools."""
