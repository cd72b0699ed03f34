"""The inference service: computes scores and embeddings of tiles over KServe v2 gRPC."""
