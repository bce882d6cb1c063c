"""Make a rank look like a world of one, while it works on the items of a map."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist

from torchfoo._system import environment, identity, torch_output
from torchfoo._system.private import pytorch
from torchfoo._system.process_group import OUR_THREADS, is_distributed, uses_nccl
from torchfoo._train import training_state
from torchfoo._train.current_rank import get_local_rank, get_world_size

_groups_of_one = weakref.WeakKeyDictionary[Any, Any]()  # by the default group


@contextmanager
def entered() -> Iterator[None]:
    """Have torchfoo, `torch.distributed` and the environment all say rank 0 of 1 in this block.

    The rank keeps its device and its local rank. Libraries such as accelerate need a group to put
    their model on that device, so the block has a real one.
    """
    with ExitStack() as undo:
        undo.enter_context(training_state.current().in_map())
        if get_world_size() > 1:
            undo.enter_context(environment.patched(_variables()))
        if is_distributed() and dist.get_world_size() > 1:
            undo.enter_context(_group_of_one())
        yield


def _variables() -> dict[str, str]:
    rank_info = environment.RankPosition(local_rank=get_local_rank())
    variables = environment.for_rank(rank_info, on_gpus=True, endpoint=None)
    del variables["TORCHELASTIC_RUN_ID"]
    for launcher in identity.LAUNCHERS:  # accelerate prefers MPI's variables to torchrun's
        names = launcher.rank, launcher.world_size
        if all(os.environ.get(name, "").isdigit() for name in names):
            variables |= dict(zip(names, ("0", "1"), strict=True))
    return variables


@contextmanager
def _group_of_one() -> Iterator[None]:
    world = dist.group.WORLD
    if world not in _groups_of_one:
        with torch_output.dropped(1):
            backend = "cpu:gloo,cuda:nccl" if uses_nccl() else "gloo"
            _groups_of_one[world] = pytorch.new_group_of_one(backend)
    # Our own threads go on in the real world, and so does one that an earlier call left saving.
    others = {t.ident for t in threading.enumerate() if not t.daemon or t.name == OUR_THREADS}
    others.discard(threading.get_ident())

    def is_in_item() -> bool:
        return threading.get_ident() not in others

    def check(group: Any) -> None:
        if group.size() > 1 and is_in_item():
            raise RuntimeError(
                "an item of Ranks.map runs on one rank alone, so it can't use a sharded model, "
                "torch's DDP wrapper or anything else that was made for all ranks. Use Ranks.run "
                "for that, or keep a plain model"
            )

    with (
        pytorch.replacing_default_group(_groups_of_one[world], is_in_item),
        pytorch.checking_operations(check),
    ):
        yield
