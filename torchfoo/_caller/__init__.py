"""Ranks that torchfoo starts: reaching their hosts, supervising them, and naming what went wrong.

Runs in: the caller.
May import: _options, _mirror, _state, _pickling, _world, _watch, _checkpoint, _helpers, _group,
_cluster, _protocol, and the basics.
"""
