"""In the caller: changes to the user's modules from before `import torchfoo`.

Such a module was recorded late, as if its import had made them. They show only where its source
gives a value as a literal.
"""

import ast
import dataclasses
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from enum import EnumMeta
from types import ModuleType, SimpleNamespace
from typing import Any

from torchfoo._mirror import changes
from torchfoo._mirror.changes import Change, Mark, Path
from torchfoo._mirror.records import Homes, Node, Reader, Record
from torchfoo._pickling.reducers import is_atom

_RECORDS = (dict, SimpleNamespace, Namespace)


def mark_early_changes(record: Record, module: ModuleType, homes: Homes) -> list[Change]:
    """Have what differs from the source count as changed. Returns those that are plain values."""
    reader, found = Reader(homes), []

    def compare(owner: Node, path: Path, step: Any, literal: Any) -> None:
        recorded = owner.parts.get(step, Mark.ABSENT)
        if type(recorded) is Node and recorded.kind == id(type(literal)):
            parts = reader.parts(literal)
            for inner in {**parts, **recorded.parts} if recorded.has_parts else ():
                if inner != "__class__":
                    compare(recorded, (*path, step), inner, parts.get(inner, Mark.ABSENT))
            return
        is_descriptor = hasattr(
            type(changes.follow(module, (*path[1:], step), changes.peek)), "__get__"
        )
        if not is_descriptor and (type(recorded) is not type(literal) or recorded != literal):
            record.mark_changed(owner, step)
            if is_atom(recorded) and type(step) is not int:
                found.append(Change(path, step, recorded))

    def compare_scope(scope: Any, obj: Any, node: Node, path: Path) -> None:
        for name, literal in _literals(scope, obj):
            if name in node.parts:
                compare(node, path, name, literal)
        for line in scope.body:
            inner = node.parts.get(line.name) if isinstance(line, ast.ClassDef) else None
            if type(inner) is Node and type(cls := vars(obj).get(line.name)) is not EnumMeta:
                compare_scope(line, cls, inner, (*path, line.name))

    with suppress(ImportError, OSError, SyntaxError, TypeError):  # the file is gone, or edited
        tree = ast.parse(module.__spec__.loader.get_source(record.name) or "")  # type: ignore[union-attr]
        compare_scope(tree, module, record.top, (record.name,))
    return found


def _literals(scope: Any, owner: Any) -> Iterator[tuple[str, Any]]:
    """What lines like `LR = 0.1` and `cfg = Config(lr=0.1)` make, where nothing else assigns."""
    lines = [line for line in scope.body if not isinstance(line, ast.FunctionDef | ast.ClassDef)]
    parts = [part for line in lines for part in ast.walk(line) if isinstance(part, ast.Name)]
    stores = Counter(part.id for part in parts if isinstance(part.ctx, ast.Store))
    for line in lines:
        if isinstance(line, ast.Assign | ast.AnnAssign) and line.value:
            target = line.targets[0] if isinstance(line, ast.Assign) else line.target
            if isinstance(target, ast.Name) and stores[target.id] == 1:
                with suppress(ValueError, TypeError):  # it is worked out, perhaps from the rank
                    yield target.id, _evaluate(line.value, vars(owner).get(target.id))


def _evaluate(expression: ast.expr, now: object) -> Any:
    kind = type(now)
    is_record = dataclasses.is_dataclass(kind) and not hasattr(kind, "__post_init__")
    if not (isinstance(expression, ast.Call) and (is_record or kind in _RECORDS)):
        return ast.literal_eval(expression)
    if ast.unparse(expression.func).rpartition(".")[2] != kind.__name__:
        raise ValueError("another function made it")
    named: Any = {word.arg: ast.literal_eval(word.value) for word in expression.keywords}
    return kind(*map(ast.literal_eval, expression.args), **named)
