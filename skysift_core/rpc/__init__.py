"""The gRPC transport: servers, channels, security, statuses and message conversion."""
