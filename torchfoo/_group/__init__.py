"""Making, placing and ending the process group.

Runs in: any rank, whoever started it. The caller also uses the pure `placement`.
May import: _cluster, and the basics.
"""
