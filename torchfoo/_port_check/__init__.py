"""This package has `assert_same_training`, which compares gradients on one rank and on several.

    check      starts the two runs, and builds the error message
    recorder   runs the function in a rank, and stops it after a few optimizer steps

Runs in: the caller, and `recorder` in the ranks.
May import: _api, _options, _caller, _payload, _train, _system, and the basics.
"""
