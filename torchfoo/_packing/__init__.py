"""What travels between the caller and the ranks: the call, the script, settings and log records.

Start at calls.py. `pickler` and `parcel` make the bytes; `user_modules`, `snapshot` and `patches`
find what the caller has changed; `definitions` and `spares` carry the script's own code.

Runs in: the caller and the ranks. An agent never unpacks anything.
May import: _world, _cluster, _protocol, and the basics.
"""
