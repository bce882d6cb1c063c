"""What users call in a rank: who it is, collectives, shares of data, and DDP.

Runs in: any rank, whoever started it.
May import: _group, _cluster, and the basics.
"""
