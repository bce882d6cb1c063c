"""This package deals with the machine, the cluster and the process group.

    devices, cpu_cores     GPUs, which no other file touches, and cores
    identity, slurm        which rank a launcher's variables make this, and what a Slurm job has
    environment, network   the variables that ranks get, and their addresses and ports
    process_group          joining the group and leaving it; `rendezvous` and `placement` help
    torch_output           dropping what torch prints as it makes a group
    signing                pickles that can safely pass through the group's store
    files, clock           nameless files, and a clock that leaves out pauses
    private/               every use of another project's private API

Runs in: the caller, the agents and the ranks.
May import: the basics.
"""
