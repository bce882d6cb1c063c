"""The `torchfoo` command, which runs a script that was written for torchrun.

    command   from the command line to a call, and from its end to a status; start here
    flags     which flags there are, and how they may be spelled
    meaning   what they mean in torchfoo's own options

Runs in: the caller.
May import: _dispatch, _options, _launcher, _rank, _world, _pickling, _cluster, _protocol, and the
basics.
"""
