"""What the caller runs on each host."""

import sys

from torchfoo._agent.main import main

main(remote=sys.argv[1] == "remote")
