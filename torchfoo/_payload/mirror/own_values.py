"""In a rank: which globals its imports have worked out from the rank, the environment or the host.

Those stay the rank's own. It watches its imports for reads of the group, and of variables that
differ from the caller's. Questions about the host or its GPUs show by their words. From each such
statement at a module's top level, it follows names through the source.
"""

import ast
import inspect
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from types import ModuleType

from torchfoo._payload.mirror.outline import Global, Path
from torchfoo._payload.pickling import scripts
from torchfoo._payload.pickling.reducers import is_atom
from torchfoo._system import devices, environment
from torchfoo._system.private import pytorch

_HOST_WORDS = (
    *("gethostname", "getfqdn", "node", "uname", "cpu_count", "sched_getaffinity"),
    *("__file__", "home", "expanduser", "gettempdir", "cwd", "getcwd", "platform", "executable"),
)
_GPU_WORDS = ("cuda", "mps", "xpu", "accelerator", "current_device")
# An expression with one of these is the caller's, even beside one that depends on the rank.
_DRAWING_WORDS = {
    *("time", "time_ns", "now", "utcnow", "today", "strftime", "uuid1", "uuid4", "token_hex"),
    *("random", "rand", "randn", "randint", "randperm", "randrange", "urandom", "mkdtemp"),
}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Cause(IntEnum):
    MACHINE = 1  # settings stay the rank's own. Data is the caller's, on the rank's device.
    RANK = 2  # data stays too, since it may be this rank's share


class OwnValues:
    def __init__(self) -> None:
        self._reads: dict[str, dict[int, Cause]] = defaultdict(dict)  # by module and line
        self._globals: dict[Global, Cause] = {}
        self._objects: dict[int, Cause] = {}  # by id, since another name may hold one
        self._words: dict[str, Cause] = {}  # that stand for such a value, in any module
        self._drawn_labels: set[str] = set()

    def cause_of(self, path: Path) -> Cause | None:
        """For the part at `path`."""
        if not self._globals:
            return None
        labels = (step[0] if type(step) is tuple else step for step in path[2:])
        if not self._drawn_labels.isdisjoint(label for label in labels if type(label) is str):
            return None
        cause = self._globals.get((path[0], path[1]))
        if cause is None:
            value = getattr(sys.modules.get(path[0]), "__dict__", {}).get(path[1])
            cause = self._objects.get(id(value))
        return cause

    @contextmanager
    def watching(self, differs: Callable[[str, str], bool]) -> Iterator[None]:
        """Around imports. `differs` takes a module, and a variable that it has read."""

        def note(variable: str = "RANK") -> None:
            frame = inspect.currentframe()
            while frame and frame.f_code.co_name not in ("<module>", "parallelize"):
                frame = frame.f_back
            if frame is None or frame.f_code.co_name == "parallelize":  # it only checks them
                return
            module = frame.f_globals.get("__name__", "")
            if variable in environment.PER_RANK or variable == devices.VISIBLE:
                if variable == devices.VISIBLE:
                    cause = Cause.MACHINE
                else:
                    cause = Cause.RANK
            elif variable == "OMP_NUM_THREADS" or differs(module, variable):
                cause = Cause.MACHINE
            else:
                return
            lines = self._reads[module]
            lines[frame.f_lineno] = max(cause, lines.get(frame.f_lineno, cause))

        with environment.watching_reads(note), pytorch.watching_default_group(note):
            yield

    def study(self, modules: list[str], is_other_host: bool, has_gpus: bool) -> None:
        """Once these have been imported. `has_gpus` says that the caller or this rank has one."""
        words: list[str] = []
        if is_other_host:
            words += _HOST_WORDS
        if is_other_host or has_gpus:
            words += _GPU_WORDS
        for word in words:
            self._words.setdefault(word, Cause.MACHINE)
        if not (self._words or self._reads.keys() & modules):
            return
        sources = {name: _source_of(name) for name in modules if name in sys.modules}
        mentioned = {name: set(re.findall(r"\w+", source)) for name, source in sources.items()}
        known_words = None
        while known_words != self._words:  # a module may come before one that it imports
            known_words = dict(self._words)
            for name in sources:
                if name in self._reads or not mentioned[name].isdisjoint(self._words):
                    self._study_module(sys.modules[name], sources[name])

    def forget_module(self, name: str) -> None:
        self._reads.pop(name, None)
        self._globals = {key: cause for key, cause in self._globals.items() if key[0] != name}

    def _study_module(self, module: ModuleType, source: str) -> None:
        reads = self._reads.get(module.__name__, {})
        if not source:  # there is only its bytecode, so all of it counts
            for name in list(vars(module)) if reads else ():
                self._note(module, name, max(reads.values()))
            return
        tree = _parse(source)
        for statement in _statements(tree):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._study_import(module, statement)
                continue
            first = min([statement.lineno, *(each.lineno for each in _decorators(statement))])
            lines = range(first, (statement.end_lineno or first) + 1)
            causes = [cause for line, cause in reads.items() if line in lines]
            causes += self._causes_in(module, statement)
            if causes:
                self._note_targets(module, statement, tree, max(causes))
        self._drawn_labels.update(self._find_drawn_labels(module, tree))

    def _study_import(self, module: ModuleType, statement: ast.Import | ast.ImportFrom) -> None:
        for alias in statement.names:
            if alias.name == "*":
                names = self._words.keys() & vars(module).keys()
            else:
                names = {alias.name}
            for name in self._words.keys() & names:
                self._note(module, alias.asname or name, self._words[name])

    def _causes_in(self, module: ModuleType, node: ast.AST) -> list[Cause]:
        causes = []
        for part in ast.walk(node):
            if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load):
                causes.append(self._globals.get((module.__name__, part.id)))
                if part.id == "__file__":
                    causes.append(self._words.get(part.id))
            elif isinstance(part, ast.Attribute) and _is_of_a_module(module, part):
                causes.append(self._words.get(part.attr))
            elif isinstance(part, ast.alias):
                causes.append(self._words.get(part.name))
        return list(filter(None, causes))

    def _note_targets(
        self, module: ModuleType, statement: ast.stmt, tree: ast.Module, cause: Cause
    ) -> None:
        for target in _targets(statement, tree):
            owner = module
            names = _dotted_names(target)
            while len(names) > 1 and type(vars(owner).get(names[0])) is ModuleType:
                owner = vars(owner)[names.pop(0)]
            if names:
                self._note(owner, names[0], cause)

    def _note(self, module: ModuleType, name: str, cause: Cause) -> None:
        value = vars(module).get(name)
        if name not in vars(module) or scripts.origin(module.__name__) != "user":
            return
        key = module.__name__, name
        self._globals[key] = max(cause, self._globals.get(key, cause))
        self._words[name] = max(cause, self._words.get(name, cause))
        if not is_atom(value):
            self._objects[id(value)] = self._globals[key]

    def _find_drawn_labels(self, module: ModuleType, tree: ast.Module) -> set[str]:
        """Fields like `run`, in `Config(rank=RANK, run=uuid4().hex)`."""
        drawn = set()
        others = set()
        for label, expression in _labelled(tree):
            words = _words_in(expression)
            is_own = self._causes_in(module, expression) or words & {
                "environ",
                "getenv",
                "get_rank",
            }
            if is_own:
                others.add(label)
            elif words & _DRAWING_WORDS:
                drawn.add(label)
        return drawn - others


def _source_of(name: str) -> str:
    with suppress(AttributeError, ImportError, OSError):
        return sys.modules[name].__loader__.get_source(name) or ""  # type: ignore[union-attr]
    return ""


def _parse(source: str) -> ast.Module:
    with warnings.catch_warnings(), suppress(SyntaxError):  # the file has been edited since
        warnings.simplefilter("ignore")  # the import has given them
        return ast.parse(source)
    return ast.Module([], [])


def _statements(tree: ast.Module) -> Iterator[ast.stmt]:
    """Those at the top level. `a, b = 1, 2` counts as two."""
    for statement in tree.body:
        if isinstance(statement, ast.Assign):
            sides = [*statement.targets, statement.value]
        else:
            sides = []
        tuples = [side.elts for side in sides if isinstance(side, ast.Tuple)]
        if len(sides) != 2 or len(tuples) != 2 or len(tuples[0]) != len(tuples[1]):
            yield statement
            continue
        for target, value in zip(*tuples, strict=True):
            yield ast.copy_location(ast.Assign([target], value), value)


def _words_in(node: ast.AST) -> set[str | None]:
    return {getattr(part, "attr", None) or getattr(part, "id", None) for part in ast.walk(node)}


def _decorators(statement: ast.stmt) -> list[ast.expr]:
    if isinstance(statement, _DEFINITIONS):
        return statement.decorator_list
    return []


def _dotted_names(node: ast.AST) -> list[str]:
    """`a.b[0].c` gives `a` and `b`."""
    if isinstance(node, ast.Name):
        return [node.id]
    if isinstance(node, ast.Subscript | ast.Starred):
        return _dotted_names(node.value)
    if isinstance(node, ast.Attribute):
        names = _dotted_names(node.value)
        if names:
            return [*names, node.attr]
        return []
    return []


def _is_of_a_module(module: ModuleType, attribute: ast.Attribute) -> bool:
    """Like `conf.RANK` or `Path.home`, and unlike `self.node`."""
    names = _dotted_names(attribute)
    return bool(names) and isinstance(vars(module).get(names[0]), ModuleType | type)


def _targets(node: ast.AST, tree: ast.Module) -> Iterator[ast.AST]:
    """What a statement at the top level may assign or change."""
    if isinstance(node, _DEFINITIONS):
        yield ast.Name(node.name)
        return
    if isinstance(node, ast.alias):
        yield ast.Name(node.asname or node.name)
    elif isinstance(getattr(node, "ctx", None), ast.Store):
        yield node
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        yield from _changed_by(node.value, tree)
    for child in ast.iter_child_nodes(node):
        yield from _targets(child, tree)


def _changed_by(call: ast.Call, tree: ast.Module) -> Iterator[ast.AST]:
    """A call whose value isn't used: `cfg.update(...)`, `fill(cfg)` or `set_up()`."""
    if isinstance(call.func, ast.Attribute):
        yield call.func.value
    name = getattr(call.func, "id", None)
    functions = [f for f in tree.body if isinstance(f, ast.FunctionDef) and f.name == name]
    if functions or name == "setattr":
        yield from call.args
    for part in (part for function in functions for part in ast.walk(function)):
        if isinstance(part, ast.Global):
            yield from map(ast.Name, part.names)
        elif isinstance(part, ast.Attribute | ast.Subscript) and isinstance(part.ctx, ast.Store):
            yield part


def _labelled(tree: ast.Module) -> Iterable[tuple[str, ast.expr]]:
    """Keyword arguments, entries of dicts and assignments, each with its expression."""
    for node in ast.walk(tree):
        if isinstance(node, ast.keyword) and node.arg:
            yield node.arg, node.value
        elif isinstance(node, ast.Dict):
            for key, value in zip(node.keys, node.values, strict=True):
                if isinstance(key, ast.Constant) and isinstance(key.value, str):
                    yield key.value, value
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            for target in targets:
                for name in _dotted_names(target)[-1:]:
                    yield name, node.value
