"""The skysift.v1 servicers, and the conversions between protobuf messages and Python values."""
