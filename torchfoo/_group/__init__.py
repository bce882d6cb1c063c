"""The process group and all that uses it: placement, helpers, collectives, checkpoints and waits.

Runs in: any rank, whoever started it. The caller also uses the pure `placement` and `stuck`.
May import: _cluster, _protocol, and the basics.
"""
