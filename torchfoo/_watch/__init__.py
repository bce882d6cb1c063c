"""This package tracks each rank's distributed operations, and finds the rank behind a hang.

Runs in: any rank, whoever started it. The caller uses the pure `stuck` and `diagnosis`.
May import: _train, _protocol, _system, and the basics.
"""
