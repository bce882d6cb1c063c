"""`make_loader`: the same batches, with the same random numbers, at every world size.

    loader       the function and its `DataLoader`; start here
    batches      one iteration: from what has been read to the pieces that the user gets
    steps        a step of micro-batches, with `buffers` for what BatchNorm keeps
    cuts         which pieces of a batch a rank gets, and their weights
    orders       the order of a map-style data set's items
    indexed      reading such a data set; `streams` reads a stream, and `workers` runs both
    same_data    the check that ranks have the same data; `same_weights` is that for modules

Runs in: any rank, whoever started it, and its DataLoader workers.
May import: _system, and the basics.
"""
