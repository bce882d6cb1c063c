"""This package is the `torchfoo` command, which runs a script that was written for torchrun.

    main         runs the command line as a call, and sets the exit status; start here
    flags        which flags there are, and how they may be spelled
    translation  turns them into torchfoo's own options

Runs in: the caller.
May import: _dispatch, _options, _option_values, _launcher, _caller, _rank, _payload, _protocol,
_system, and the basics.
"""
