"""Copy and inspect whatever state a user's processor or criterion keeps.

`copy.deepcopy` will not do: it shares closures, copies whole models and tokenizers, and fails on grammars.
"""

import copy
import enum
import functools
import inspect
import logging
import math
import re
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers

#: Objects are visited breadth first. Those beyond this many, and the items of longer containers, count as constants.
_MOST = 1000
_LARGEST_ARRAY = 2**22
_ATOMS = (type(None), int, float, complex, str, bytes, range, enum.Enum, np.generic, torch.dtype, torch.device)
_CONSTANTS = (type, types.ModuleType, types.BuiltinFunctionType, re.Pattern, logging.Logger, torch.nn.Parameter)
_LOADED = (transformers.PreTrainedModel, transformers.PreTrainedTokenizerBase, transformers.ProcessorMixin)
_XGRAMMAR_CONSTANTS = ("CompiledGrammar", "TokenizerInfo")
_CONTAINERS = (list, tuple, deque, set, frozenset, dict)


class Copy:
    """A copy of `code` that shares no state with it, unless `whole` is False."""

    def __init__(self, code: Any) -> None:
        self.whole = True
        self._chosen = {id(node) for node in _walk(code)}
        self._made: dict[int, Any] = {}
        self.code = self._of(code)

    def _of(self, node: Any) -> Any:
        if id(node) in self._chosen and id(node) not in self._made:
            try:
                self._made[id(node)] = self._build(node)
            except Exception:  # a lock, a file, or an object of some C library
                self._made[id(node)], self.whole = node, False
        return self._made.get(id(node), node)

    def _build(self, node: Any) -> Any:
        if isinstance(node, types.FunctionType):
            return self._function(node)
        if isinstance(node, types.MethodType):
            return types.MethodType(node.__func__, self._of(node.__self__))
        if isinstance(node, functools.partial):
            keywords = {name: self._of(value) for name, value in node.keywords.items()}
            return functools.partial(self._of(node.func), *map(self._of, node.args), **keywords)
        if type(node) is tuple:
            return tuple(map(self._of, node))
        if isinstance(node, torch.Tensor):
            return node.detach().clone()
        if _is_xgrammar(node, "GrammarMatcher"):
            return node.fork()
        if hasattr(node, "__del__") or hasattr(node, "close"):
            raise TypeError("a resource")
        parts = _parts(node)
        if not parts and not isinstance(node, _CONTAINERS):
            return copy.deepcopy(node)
        self._made[id(node)] = clone = copy.copy(node)  # first, as its parts may lead back to it
        for key, part in parts.items():
            if (made := self._of(part)) is not part:
                clone.__setitem__(key, made) if isinstance(node, _CONTAINERS) else object.__setattr__(clone, key, made)
        return clone

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        old = function.__closure__ or ()
        cells = tuple(self._made.setdefault(id(cell), types.CellType()) for cell in old)
        clone = types.FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
        self._made[id(function)] = clone
        for cell, source in zip(cells, old, strict=True):
            cell.cell_contents = self._of(source.cell_contents)
        clone.__defaults__ = function.__defaults__ and tuple(map(self._of, function.__defaults__))
        clone.__kwdefaults__ = function.__kwdefaults__
        vars(clone).update({name: self._of(value) for name, value in vars(function).items()})
        return clone


def state_of(code: Any) -> dict[str, list[Any]]:
    """A summary of each variable that `code` holds or names. Equal summaries mean that no change can be seen."""
    owner = code.__self__ if isinstance(code, types.MethodType) else code
    variables = {str(name): part for name, part in _parts(owner).items()}
    variables |= {f"global {name}": value for name, value in _globals_of(code).items()}
    if not isinstance(owner, types.FunctionType):
        shared = vars(type(owner)).items()
        variables |= {
            f"class variable {name}": value for name, value in shared if isinstance(value, list | dict | set | int)
        }
    return {name: [_summary(value), *map(_summary, _walk(value))] for name, value in variables.items()}


def changed_variables(before: dict[str, list[Any]], after: dict[str, list[Any]]) -> list[str]:
    """The variables in which two results of `state_of` differ."""
    return [name for name in after if before.get(name) != after[name]]


def is_shared(variable: str) -> bool:
    """Whether all copies have a variable of `state_of` in common."""
    return " " in variable


def entry_point(code: Any) -> Any:
    """The function that runs when `code` is called, inside any decorators."""
    return inspect.unwrap(code if inspect.isroutine(code) else type(code).__call__)


def _globals_of(code: Any) -> dict[str, Any]:
    function = entry_point(code)
    names, known = getattr(getattr(function, "__code__", None), "co_names", ()), getattr(function, "__globals__", {})
    return {name: known[name] for name in names if name in known and not callable(known[name])}


def _is_xgrammar(node: Any, *names: str) -> bool:
    return type(node).__name__ in names and type(node).__module__.startswith("xgrammar")


def _may_change(node: Any) -> bool:
    if isinstance(node, _ATOMS + _CONSTANTS + _LOADED) or _is_xgrammar(node, *_XGRAMMAR_CONSTANTS):
        return False
    return not isinstance(node, torch.Tensor | np.ndarray) or math.prod(node.shape) <= _LARGEST_ARRAY


def _parts(node: Any) -> dict[Any, Any]:
    if isinstance(node, _CONTAINERS):
        if len(node) > _MOST or isinstance(node, set | frozenset):
            return {}
        return dict(node) if isinstance(node, dict) else dict(enumerate(node))
    if isinstance(node, types.FunctionType):
        cells = zip(node.__code__.co_freevars, node.__closure__ or (), strict=True)
        filled = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
        return filled | {"defaults": node.__defaults__} | vars(node)
    if isinstance(node, types.MethodType):
        return {"self": node.__self__}
    if isinstance(node, functools.partial):
        return {"func": node.func, **dict(enumerate(node.args)), **node.keywords}
    if isinstance(node, torch.Tensor):
        return {}
    slots = [name for name in getattr(type(node), "__slots__", ()) if not name.startswith("__") and hasattr(node, name)]
    return {name: getattr(node, name) for name in slots} | getattr(node, "__dict__", {})


def _walk(root: Any) -> Iterator[Any]:
    """The objects that may change, nearest first."""
    queue = deque(filter(_may_change, [root]))
    seen = set(map(id, queue))
    while queue:
        node = queue.popleft()
        yield node
        for part in _parts(node).values() if len(seen) < _MOST else ():
            if id(part) not in seen and _may_change(part):
                seen.add(id(part))
                queue.append(part)


def _summary(node: Any) -> Any:
    if isinstance(node, _ATOMS):
        return node
    if isinstance(node, torch.Tensor):  # a tensor on a GPU is not read, as that would wait for the device
        is_read = node.is_cpu and node.numel() <= _MOST and node.layout == torch.strided
        return node.shape, is_read and str(node.tolist())
    if isinstance(node, np.ndarray):
        return node.shape, node.size <= _MOST and node.tobytes()
    if not _may_change(node):
        return type(node)
    atoms = [part for part in _parts(node).values() if isinstance(part, _ATOMS)]
    return type(node), isinstance(node, _CONTAINERS) and len(node), atoms
