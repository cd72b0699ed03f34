version: v2
modules:
  - path: protos
  # Filled by `make lint-protos` from the googleapis-common-protos package.
  - path: build/googleapis
    lint:
      ignore:
        - build/googleapis
lint:
  use:
    - STANDARD
