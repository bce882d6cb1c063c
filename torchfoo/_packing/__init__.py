"""What travels between the caller and the ranks: the call, the script, settings and log records.

Start at calls.py, which uses all the rest:

    objects to bytes     parcel, pickler, reducers, torch_reducers
    the script's code    scripts, definitions, spares
    changes to modules   module_state picks a call's `changes` from user_modules (with snapshot,
                         contents and early_changes) and from installed_modules (with bytecode)
    the process's state  caller_settings, random_state, log_records
    what can't travel    unpicklable, hazards

Runs in: the caller and the ranks. An agent never unpacks anything.
May import: _world, _cluster, _protocol, and the basics.
"""
