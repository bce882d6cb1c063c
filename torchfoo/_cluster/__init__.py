"""Facts about where a process runs: launchers' variables, Slurm, GPUs, cores and addresses.

Runs in: the caller, the agents and the ranks.
May import: the basics.
"""
