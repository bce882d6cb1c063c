"""One object to bytes and back: tensors, the script's code, and naming what can't travel.

Start at payload.py.

Runs in: the caller and the ranks. An agent never unpacks anything.
May import: _train, _protocol, _system, and the basics.
"""
