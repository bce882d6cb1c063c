"""What travels between the caller and the ranks: the call, the script, settings and log records.

Runs in: the caller and the ranks. An agent never unpacks anything.
May import: _cluster, _protocol, and the basics.
"""
