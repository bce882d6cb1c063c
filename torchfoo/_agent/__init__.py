"""The agent: one process on each host, which starts, stops and reaps the ranks there.

Runs in: an agent.
May import: _rank, _pickling, _world, _cluster, _protocol, and the basics.
"""
