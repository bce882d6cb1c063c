"""x

Runs in: the caller and the ranks.
May import: _pickling, _world, _cluster, _protocol, and the basics.
"""
