"""This package packs what goes to the ranks, and what comes back.

    call        a function with its arguments
    kept        the handle of an object that stays in the ranks
    mirror/     packs a call with the caller's modules and settings, and unpacks it in a rank
    state/      finds what a call has changed, and makes those changes in the caller's objects
    pickling/   one object to bytes and back, for both

Runs in: the caller and the ranks.
May import: _train, _protocol, _system, and the basics.
"""
