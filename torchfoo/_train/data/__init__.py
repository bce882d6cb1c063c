"""This package has `make_loader`, whose batches and random numbers don't depend on world size.

A *global batch* is the items of one step, for all ranks together. It is split into *local batches*,
each of which is what one rank gets for one forward pass: its share, or one micro-batch.

    loader       has the function and its `DataLoader`; start here
    options      checks the function's arguments
    position     keeps the loader's epoch, and its position in that
    iterator     hands out the batches of one epoch, and `process_state` has the current one
    steps        gives a step's micro-batches, and `buffers` keeps BatchNorm's statistics meanwhile
    batches      gives every rank as many local batches, with their weights
    splits       decides which items of a global batch a rank gets
    orders       decides the order of a map-style data set's items
    indexed      reads such a data set, `streams` reads a stream, and `workers` runs both
    same_data    checks that the ranks have the same data, and `same_weights` the same modules
    labels       warns of a loss over tokens that has no `count`

Runs in: any rank, whoever started it, and its DataLoader workers.
May import: _system, and the basics.
"""
