"""This package has what users call in a rank. It knows nothing of who started that rank.

    collectives/   values between ranks
    data/          `make_loader`
    averaging/     the averaging of gradients that `make_ddp` starts
    models/        `make_ddp` and `make_fsdp`
    checkpoints/   saving and loading

Those share the files beside this one:

    current_rank   which rank this is, and its device
    seeds          the global random generators
    training_state owns the hooks and the state of a call
    iterations     the loaders' current batches, with their weights and their random numbers
    ungathered     the warning about a score that covers only one rank's items
    unaveraged     the warning about trained weights that nothing averages
    world_of_one   what an item of a map sees
    rank_zero      `rank_zero_only` and `rank_zero_first`
    per_rank       the per-rank state that a call may leave in the caller's objects
    containers     values inside dicts, lists and tuples

Runs in: any rank, whoever started it.
May import: _system, and the basics.
"""
