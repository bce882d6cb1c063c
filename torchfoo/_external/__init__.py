"""Ranks that a launcher started: joining the others, finding rank 0, and watching for failures.

Runs in: each process of torchrun, srun or mpirun.
May import: _options, _group, _packing, _world, _cluster, _protocol, and the basics.
"""
