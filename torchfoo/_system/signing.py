"""This module signs pickles for the ranks' store, which anyone who reaches its port can write.

Unpickling runs code. So they are signed, with a key that has travelled over a process group.
"""

import hmac
import pickle
import secrets
from typing import Any

import torch
import torch.distributed as dist

from torchfoo._errors import LaunchError

_KEY_SIZE = 32
_DIGEST = "sha256"
_SIGNATURE_SIZE = 32


class Signer:
    """A signer signs and verifies pickles with a shared key.

    A message is valid only under its own `name`, so an old one can't be replayed as another.
    """

    def __init__(self, key: bytes) -> None:
        self._key = key

    def dumps(self, name: str, value: object) -> bytes:
        """Return the pickle of `value`, signed for `name`."""
        data = pickle.dumps(value)
        return self._signature(name, data) + data

    def loads(self, name: str, signed: bytes) -> Any:
        """Return the value of a signed pickle, or raise `LaunchError` if the signature is wrong."""
        signature = signed[:_SIGNATURE_SIZE]
        data = signed[_SIGNATURE_SIZE:]
        if not hmac.compare_digest(signature, self._signature(name, data)):
            raise LaunchError(
                "something other than this job's processes has written to their store; its port "
                "must be open to them alone"
            )
        return pickle.loads(data)

    def _signature(self, name: str, data: bytes) -> bytes:
        signature = hmac.new(self._key, f"{name}\0".encode(), _DIGEST)
        signature.update(data)
        return signature.digest()


def agree_on_key(group: Any, device: torch.device) -> Signer:
    """Return a `Signer` with a random key from rank 0.

    This is a collective of `group`, which may be a bare gloo group, on tensors on `device`.
    """
    key = torch.tensor(list(secrets.token_bytes(_KEY_SIZE)), dtype=torch.uint8, device=device)
    group.broadcast(key, 0).wait()
    return Signer(bytes(key.tolist()))


def bare_gloo_group(store: "dist.Store", name: str, rank: int, size: int) -> Any:
    """Make a gloo group that torch doesn't register, so that the user's code can't see it."""
    timeout = dist.constants.default_pg_timeout
    return dist.ProcessGroupGloo(dist.PrefixStore(name, store), rank, size, timeout)
