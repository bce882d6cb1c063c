"""`python -m torchfoo`."""

from torchfoo._cli.command import main

main()
