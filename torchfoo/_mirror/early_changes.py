"""In the caller: changes to the user's modules from before `import torchfoo`.

The snapshot of such a module was taken late, and holds them as if its import had made them. They
show only where the module's source gives a value as a literal.
"""

import ast
import dataclasses
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from torchfoo._mirror import user_modules
from torchfoo._mirror.changes import Change

_RECORDS = (dict, SimpleNamespace, Namespace)


def correct_late_snapshots() -> None:
    """Also notes the changes for the imports that came later, which may have read them."""
    found: list[Change] = []
    for name, record in list(user_modules.imports.items()):
        if record.late and record.snapshot:
            record.late, module = False, sys.modules[name]
            with suppress(ImportError, OSError, SyntaxError):  # the file is gone, or edited
                tree = ast.parse(module.__spec__.loader.get_source(name) or "")  # type: ignore[union-attr]
                for owner, key, original in _literals(tree, module):
                    found += filter(
                        user_modules.is_plain, record.snapshot.correct(owner, key, original)
                    )
        elif found:
            record.preceded_by += found


def _literals(scope: Any, owner: Any) -> Iterator[tuple[Any, str, Any]]:
    """What lines like `LR = 0.1` and `cfg = Config(lr=0.1)` make, where nothing else assigns."""
    lines = [line for line in scope.body if not isinstance(line, ast.FunctionDef | ast.ClassDef)]
    parts = [part for line in lines for part in ast.walk(line) if isinstance(part, ast.Name)]
    stores = Counter(part.id for part in parts if isinstance(part.ctx, ast.Store))
    for line in scope.body:
        if isinstance(line, ast.ClassDef) and isinstance(vars(owner).get(line.name), type):
            yield from _literals(line, vars(owner)[line.name])
        elif isinstance(line, ast.Assign | ast.AnnAssign) and line.value:
            target = line.targets[0] if isinstance(line, ast.Assign) else line.target
            if isinstance(target, ast.Name) and stores[target.id] == 1:
                with suppress(ValueError, TypeError):  # it is worked out, perhaps from the rank
                    yield owner, target.id, _evaluate(line.value, vars(owner).get(target.id))


def _evaluate(expression: ast.expr, now: object) -> Any:
    kind = type(now)
    is_record = dataclasses.is_dataclass(kind) and not hasattr(kind, "__post_init__")
    if not (isinstance(expression, ast.Call) and (is_record or kind in _RECORDS)):
        return ast.literal_eval(expression)
    if ast.unparse(expression.func).rpartition(".")[2] != kind.__name__:
        raise ValueError("another function made it")
    named: Any = {word.arg: ast.literal_eval(word.value) for word in expression.keywords}
    return kind(*map(ast.literal_eval, expression.args), **named)
