"""All that happens under torchrun, srun or mpirun: finding rank 0, joining, and fanning out.

Runs in: each process that a launcher has started.
May import: _state, _caller, _options, _mirror, _pickling, _world, _watch, _helpers, _group,
_cluster, _protocol, and the basics.
"""
