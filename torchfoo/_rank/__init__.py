"""The life of a rank that torchfoo started: its calls, its line to the agent, and its exit.

Runs in: a rank.
May import: _group, _packing, _world, _cluster, _protocol, and the basics.
"""
