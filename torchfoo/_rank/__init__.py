"""The life of a rank that torchfoo started: its calls, its line to the agent, and its exit.

Runs in: a rank.
May import: _state, _mirror, _pickling, _world, _watch, _helpers, _group, _cluster, _protocol, and
the basics.
"""
