"""Who waits for whom: what a rank has posted, what holds it up, and whom to blame.

Runs in: any rank, whoever started it. The caller uses the pure `stuck` and `diagnosis`.
May import: _train, _protocol, _system, and the basics.
"""
