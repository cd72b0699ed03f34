"""The entry point of `python -m skysift`."""

from skysift.cli.main import main

raise SystemExit(main())
