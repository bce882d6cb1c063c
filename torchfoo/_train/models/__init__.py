"""This package makes the ranks' modules train as one model.

    ddp            `make_ddp` and `no_sync`
    fsdp           `make_fsdp`
    blocks         which parts of a model it shards
    precision      its mixed precision, in a world of one
    unfilled       tensors on the meta device
    sharded        between whole tensors and DTensors
    optimizers     keeps an optimizer with its parameters
    unused         drops the gradients of weights that no rank has used
    full_weights   refuses the optimizers that can't step a shard

Runs in: any rank, whoever started it.
May import: _system, and the basics.
"""
