"""This package updates the caller's objects in place, as a plain function call would.

An object has the same index in the pickler's memo as its copy has in the unpickler's, so both sides
can refer to it by that number. Such an object is *known*. Each side takes a shallow snapshot of the
mutable ones, and later sends what differs as *edits*: "set this part of object 17 to this value".

    In the caller   originals       tracks the objects that a call has sent; start here
                    roots           finds what a call may change, if anything
                    stale           fetches their state on first use, while a generator is paused
                    loop_edits      finds the changes that the caller's loop must send to the ranks
                    names           names objects in warnings
    In a rank       copies          tracks this rank's copies of the caller's objects
                    known           looks those copies up by number
                    table           maps them to their numbers, and back
                    moves           recognizes a tensor after it has moved to a GPU
                    shards          gathers sharded tensors
                    outgoing        pickles edits, and filters out those that can't be sent
    In both         snapshot        finds what has changed in many objects
                    parts           reads and writes one object, without the objects in it
                    memory          compares and writes the bytes of tensors and arrays
                    placement       puts arriving tensors on the devices of their owners
                    writing         applies edits
                    watch           finds the small objects that are synchronized at each yield
                    pickle_watch    tells whether a pickle would come out the same again
                    yielded         sends the settings that a loop assigns in a yielded value
                    agreement       detects that ranks have changed one object in different ways
                    digests         hashes a value, with the same result in every process
                    fingerprints    detects changes in objects that have custom pickling
                    object_numbers  defines object numbers, and paths to objects that lack one

Runs in: the caller and the ranks.
May import: _train, _protocol, _system, and the basics.
"""
