"""The agent is one process on each host, which starts, stops and reaps the ranks there.

    main       handles the caller's messages; start here
    __main__   the entry point, which the caller runs on each host
    control    the control process, which shows what a fresh import reproduces
    ranks      the ranks' processes; `torchrun` has a real torchrun start them
    items      a map's items, which wait here for a free rank
    store      serves the ranks' store
    warm       what a warm agent imports ahead of its ranks

Runs in: an agent.
May import: _rank, _payload, _protocol, _system, and the basics.
"""
