"""This module runs the `torchfoo` command for `python -m torchfoo`."""

from torchfoo._command.main import main

main()
