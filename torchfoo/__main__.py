"""`python -m torchfoo`."""

from torchfoo._command import main

main()
