"""This package runs calls under a launcher, such as torchrun, srun or mpirun.

    discovery               finding rank 0
    A process per rank      join         its world; start here
                            exchange     how each learns of the others' outcomes
                            returned     a model that is returned keeps its identity
                            peers        watches the others, through `status` and `death_detector`
                            interrupter  interrupts a call that has failed in another rank
    A process per host      fan_out      its world, which starts that host's ranks
                            other_hosts  messages between those processes
    nested                  calls where a group is up already

Runs in: each process that a launcher has started.
May import: _options, _caller, _rank, _payload, _watch, _train, _protocol, _system, and the basics.
"""
