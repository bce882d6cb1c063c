"""All that happens under torchrun, srun or mpirun.

    rendezvous              finding rank 0
    One process a rank      join         its world; start here
                            exchange     how each learns of the others' outcomes
                            returned     a model that is returned stays that very model
                            peers        watches the others, through `board` and `lifeline`
                            interrupter  brings a rank back from a call that has failed elsewhere
    One process a host      fan_out      its world, which starts that host's ranks
                            other_hosts  the line between those processes
    nested                  calls where a group is up already

Runs in: each process that a launcher has started.
May import: _options, _caller, _rank, _payload, _watch, _train, _protocol, _system, and the basics.
"""
