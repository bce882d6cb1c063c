"""The messages between the caller, the agents and the ranks, and the channel that carries them.

Runs in: all three.
May import: the basics.
"""
