"""Model output for people: chips, pre-filled objects, diagnostics and scene predictions."""
