"""The `skysift` command line: argument parsing and output. No other package names its flags."""
