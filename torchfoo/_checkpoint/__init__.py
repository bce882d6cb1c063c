"""Saving and loading checkpoints.

Runs in: any rank, whoever started it.
May import: _helpers, _cluster, and the basics.
"""
