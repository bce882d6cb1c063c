"""In the caller: warnings for a call that would run, but not do what the plain call does."""

from typing import Any

import torch

from torchfoo._errors import warn
from torchfoo._packing import user_modules
from torchfoo._packing.pickler import Pickler
from torchfoo._packing.reducers import Packing, Purpose


class _WithoutOptimizers(Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if issubclass(type(obj), torch.optim.Optimizer):
            return tuple, ()
        return super().reducer_override(obj)


def check_graphs(packing: Packing) -> None:
    cut = [t for t in packing.tensors if not t.is_leaf and id(t) not in packing.in_models]
    if cut and torch.is_grad_enabled():
        warn(
            f"a tensor of shape {tuple(cut[0].shape)} in this call is part of the caller's "
            "autograd graph, and gradients will stop at the ranks' copy of it. Compute it inside "
            "the function, or pass tensor.detach() if that is what you mean."
        )


def check_optimizers(packing: Packing, everything: object, main: dict[str, Any]) -> None:
    for optimizer in packing.optimizers:
        ids = {id(p) for group in vars(optimizer).get("param_groups", ()) for p in group["params"]}
        if not ids or ids & packing.in_models or ids & user_modules.nodes.keys():
            continue
        rest = _WithoutOptimizers(Purpose.CALL, share=True, main=main)
        rest.dump(everything)
        if ids.isdisjoint(map(id, rest.packing.tensors)):
            warn(
                f"the parameters of the {type(optimizer).__name__} optimizer belong to nothing "
                "else in this call, so its steps will change no model. A returned model is a "
                "copy: return the optimizer with it, pass in_place=True, or create the optimizer "
                "inside the function."
            )
