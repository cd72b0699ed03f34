"""Model metadata and storage. This package does not import torch."""
