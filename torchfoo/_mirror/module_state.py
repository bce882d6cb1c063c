"""In the caller: which changes to imported modules go with a call."""

import inspect
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from torchfoo._errors import LaunchError, warn
from torchfoo._mirror import bytecode, early_changes, installed_modules, user_modules
from torchfoo._mirror.changes import Change, Mark, Path
from torchfoo._pickling import scripts
from torchfoo._pickling.pickler import Pickler, can_pickle
from torchfoo._pickling.reducers import Purpose

_FIX = "Create it inside the function, or call it through tfoo.on_caller."

_words_from: set[int] = set()  # the imports whose words `bytecode` has, by number


def imports() -> list[tuple[str, int, list[tuple[Any, ...]]]]:
    """What a rank imports: each module, a number that a reload changes, and what to set first."""
    user_modules.catch_up()
    early_changes.correct_late_snapshots()
    own = [(name, record) for name, record in list(user_modules.imports.items()) if record.snapshot]
    for _, record in own:
        if record.number not in _words_from:  # one of its functions may have made a patch
            _words_from.add(record.number)
            for func in _functions([record]):
                bytecode.words.update(func.__code__.co_names)
    listed = [(name, r.number, list(map(tuple, r.preceded_by))) for name, r in own]
    return [(name, 0, []) for name in bytecode.side_effect_imports()] + listed


def _functions(records: Iterable[user_modules.Import]) -> list[FunctionType]:
    nodes = (node for r in records if r.snapshot for node in r.snapshot.nodes.values())
    return [node.obj for node in nodes if type(node.obj) is FunctionType]


def _words_reached(func: Any, pickler: Pickler) -> set[str]:
    """The words in the call's code, and in the user's functions and classes that those name."""
    found = [f for f in (func, *pickler.definitions) if type(f) is FunctionType]
    words = {root for _, root in pickler.reached}
    words.update(getattr(func, "__qualname__", "").split(".")[:-1])  # a method's class
    others = set(_functions(list(user_modules.imports.values())))
    while found:
        words.update(*(bytecode.words_in(f.__code__) for f in found))
        found = [f for f in others if not words.isdisjoint(f.__qualname__.split("."))]
        others.difference_update(found)
    return words


def changes(func: Any, namespaces: list[dict[str, Any]], pickler: Pickler) -> list[Change]:
    """Those that can be pickled. `pickler` has packed the call, and will pack these."""
    func = inspect.unwrap(func) if type(func) is FunctionType else None
    home = scripts.home(func) if type(func) is FunctionType else None
    patched = installed_modules.patches(namespaces)
    own = list(_own_changes(func, home, pickler))
    found = [*patched, *installed_modules.library_settings(), *own]
    for change in (*(c for c in patched if installed_modules.is_own_code(c.value)), *own):
        if type(change.value) is FunctionType and change.value.__name__ == change.step:
            pickler.by_value.add(id(change.value))  # `functools.wraps` gave it the old one's name
    if not found or can_pickle(found, Purpose.CALL):
        return found
    words, sendable = _words_reached(func, pickler), []
    for change in found:
        if can_pickle(change, Purpose.CALL):
            sendable.append(change)
        elif not scripts.is_own(change.path[0]) or _is_missed(change, words):
            text = f"{change} is a {type(change.value).__name__}, which can't be pickled"
            if home and change.path == (home.__name__,):
                raise LaunchError(f"{text}. {_FIX}")
            warn(f"{text}, so ranks have what their own imports make. {_FIX}")
    return sendable


def _is_missed(change: Change, words: set[str]) -> bool:
    """Whether the call may use it, and a rank's import doesn't make one of the same kind."""
    *_, name = (step for step in (*change.path, change.step) if isinstance(step, str))
    snapshot: Any = user_modules.imports[change.path[0]].snapshot
    owner = next(node for node in snapshot.nodes.values() if node.path == change.path)
    return name in words and type(owner.attributes.get(change.step)) is not type(change.value)


def _own_changes(func: Any, home: ModuleType | None, pickler: Pickler) -> Iterator[Change]:
    """How the user's modules differ from their snapshots. `home` is the called function's."""
    for name, record in list(user_modules.imports.items()):
        if not (snapshot := record.snapshot):
            continue
        whole: set[str] = set()  # globals in which a change can't be told from the rest
        if snapshot.partial and record.module is home:
            whole = snapshot.partial & _words_reached(func, pickler)
        copyable: dict[int, bool] = {}
        for node, change in snapshot.changes():
            is_module = type(change.value) is ModuleType
            if is_module and change.value.__name__ == f"{name}.{change.step}":
                continue  # a submodule's import put it there
            if node.inside is None:
                yield change
            elif node.path[1] in snapshot.partial:
                whole.add(node.path[1])
            else:
                # A library's object that can't be pickled, a writer say, stays the rank's own.
                if id(node.inside) not in copyable:
                    copyable[id(node.inside)] = can_pickle(node.inside)
                if copyable[id(node.inside)]:
                    yield change
        for root in whole:
            if can_pickle(value := vars(record.module).get(root, Mark.ABSENT)):
                yield Change((name,), root, value)


def data(reached: set[Path], arguments: Iterable[Any]) -> list[Change]:
    """The data in modules' objects that the call names. An import may have drawn it at random."""
    given = {node.path[:2] for a in arguments if (node := user_modules.nodes.get(id(a)))}
    return [
        change
        for module, root in list(reached)
        if (snapshot := user_modules.imports[module].snapshot) and root not in snapshot.partial
        for change in snapshot.data_under(root, plain_values=(module, root) in given)
    ]
