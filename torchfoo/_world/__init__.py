"""What a call is, whoever starts the ranks: the `World` that takes it, and running the function.

Start at interface.py. The worlds that need other processes are in `_caller` and `_launcher`.

Runs in: the caller and the ranks.
May import: _watch, _checkpoint, _helpers, _group, _cluster, _protocol, and the basics.
"""
