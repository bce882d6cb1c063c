"""This package updates the caller's objects in place, as a plain function call would.

Pickle numbers every object of a call, alike at both ends. Each end takes a shallow snapshot of the
mutable ones. What differs from it later travels as edits, which name known objects by number.

    In the caller   originals     the objects that a call has reached; start here
                    stale         makes their first use fetch, while a generator is paused
                    loop_edits    finds what the caller then changes for the ranks
                    names         names objects in warnings
    In a rank       copies        this rank's copies of them
                    known         their numbers
                    moves         recognizes a tensor after it has moved to a GPU
                    shards        gathers sharded tensors
                    outgoing      pickles edits, and sorts out what can't travel
    In both         snapshot      finds what has changed in many objects
                    parts         reads and writes one object, without the objects in it
                    memory        compares and writes the bytes of tensors and arrays
                    placement     puts arriving tensors on the devices of their owners
                    writing       makes edits
                    watch         finds the small objects that go both ways at each yield
                    agreement     tells where ranks have changed one thing in different ways
                    digests       hashes a value alike in every process
                    fingerprints  compares what can only be pickled as a whole
                    ledger        numbers, and paths to what only rank 0 has numbered

Runs in: the caller and the ranks.
May import: _train, _protocol, _system, and the basics.
"""
