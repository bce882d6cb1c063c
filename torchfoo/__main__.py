"""`python -m torchfoo`."""

from torchfoo._command.main import main

main()
