"""The caller packs the values that go to the ranks in mid-call, and unpacks their answers."""

import inspect
from collections.abc import Iterable
from typing import Any

from torchfoo._payload.pickling import checks, payloads
from torchfoo._payload.pickling.pickler import KeyedPickler, Keys, Pickler
from torchfoo._payload.pickling.reducers import Purpose
from torchfoo._protocol.messages import Payload

_MAX_CLASSES_HELD = 1000


class ValuePacker:
    """This packs values, and keeps alive the definitions that the ranks' answers name by token.

    Attributes:
        definitions: The functions and classes that the present call has sent.
    """

    def __init__(self, same_host: bool) -> None:
        self._same_host = same_host
        self._main: dict[str, Any] = {}  # the script's globals
        self.definitions: set[Any] = set()
        self._classes: dict[type, None] = {}  # those that the ranks may keep instances of

    def _hold_classes(self, sent: Iterable[Any]) -> None:
        for cls in filter(inspect.isclass, sent):
            self._classes.pop(cls, None)
            self._classes[cls] = None
            if len(self._classes) > _MAX_CLASSES_HELD:
                del self._classes[next(iter(self._classes))]

    def pack(self, value: Any, label: str = "the value") -> Payload:
        """Pack a value for the ranks."""
        return payloads.pack_if_plain(value) or self._pack(value, label, self.definitions, False)

    def pack_item(self, item: Any, known: set[Any]) -> Payload:
        """Pack one item of a map, whose call has sent the `known` definitions."""
        return payloads.pack_if_plain(item) or self._pack(item, "the item", known, True)

    def _pack(self, value: Any, label: str, known: set[Any], copies_small_views: bool) -> Payload:
        pickler = Pickler(Purpose.TO_RANKS, known, self._same_host, self._main)
        pickler.packing.copies_small_views = copies_small_views
        with checks.naming_failure([(label, value)], pickler):
            pickler.dump(value)
        self._hold_classes(pickler.definitions)
        return payloads.pack(pickler)

    def pickler_for_edits(self, keys: Keys) -> Pickler:
        """Return a pickler for what the caller changes while a generator is paused."""
        return KeyedPickler(Purpose.TO_RANKS, self.definitions, self._same_host, self._main, keys)

    def unpack(self, answer: Payload) -> Any:
        """Load the value in a rank's answer."""
        return payloads.unpack(answer).parts[0]
