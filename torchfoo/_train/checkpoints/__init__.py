"""This package saves and loads checkpoints.

    checkpoint    the two public functions, and what each rank does in them; start here
    values        from live objects to the plain values that are stored
    restore       from those back into live objects
    rank_state    what `per_rank` stores of each rank
    archive       the file's format
    saving        what each rank writes
    writer        the records' offsets in the file, and writing them
    files         replacing the old file atomically
    background    the write that `wait=False` leaves running
    host_copy     one copy of a file in memory, for all of a host's ranks
    agreement     making one rank's failure every rank's

Runs in: any rank, whoever started it.
May import: _system, and the basics.
"""
