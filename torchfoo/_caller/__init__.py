"""Ranks that torchfoo starts: reaching their hosts, supervising them, and naming what went wrong.

Runs in: the caller.
May import: _external, _options, _group, _packing, _world, _cluster, _protocol, and the basics.
"""
