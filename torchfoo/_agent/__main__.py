"""The caller runs this module on each host to start the agent."""

import sys

from torchfoo._agent.main import main

main(remote=sys.argv[1] == "remote")
