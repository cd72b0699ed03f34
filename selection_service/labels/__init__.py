"""Label ingestion: from submitted labels to reviewed areas and merged objects."""
