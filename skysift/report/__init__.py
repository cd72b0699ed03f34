"""Self-contained HTML reports on a workspace or a study, rendered from collected data."""
