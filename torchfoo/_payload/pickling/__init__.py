"""This package turns one object into bytes and back, including tensors and the script's code.

It also names what can't be pickled. Start at payloads.py.

Runs in: the caller and the ranks. An agent never unpacks anything.
May import: _train, _protocol, _system, and the basics.
"""
