"""Tell whether a logits processor comes from a library for constrained decoding, without calling it."""

import contextlib
import dis
import functools
import types

#: Libraries for constrained decoding, by the name of their top-level module.
_GRAMMAR_LIBRARIES = {
    "xgrammar": "xgrammar",
    "outlines": "outlines",
    "outlines_core": "outlines",
    "lmformatenforcer": "lm-format-enforcer",
    "llguidance": "llguidance",
    "guidance": "guidance",
    "transformers_cfg": "transformers-cfg",
    "syncode": "syncode",
    "formatron": "formatron",
    "kbnf": "kbnf",
    "jsonformer": "jsonformer",
}
#: `grammar_library` visits at most this many objects in all, and this many items of any one list.
_MOST_PARTS = 200
_MOST_ITEMS = 16


def is_grammar(code: object) -> bool:
    """Whether a logits processor, a list of them or a `prefix_allowed_tokens_fn` enforces a grammar or a schema."""
    return grammar_library(code) is not None


def grammar_library(code: object) -> str | None:
    """Name the library for constrained decoding that some code comes from, or that it wraps.

    The code is not called. A wrapper, such as `per_prefix` or a lambda, is known by the objects that it refers to.
    """
    queue = [code]
    seen = {id(code)}
    for part in queue:
        for module in _modules_of(part):
            if library := _GRAMMAR_LIBRARIES.get(module.partition(".")[0]):
                return library
        for referent in _referents(part):
            if id(referent) not in seen and len(queue) < _MOST_PARTS:
                seen.add(id(referent))
                queue.append(referent)
    return None


def _modules_of(part: object) -> list[str]:
    if isinstance(part, types.ModuleType):
        return [part.__name__]
    if isinstance(part, types.FunctionType):
        return [part.__module__ or ""]
    kind = part if isinstance(part, type) else type(part)
    return [str(base.__module__) for base in kind.__mro__]


def _referents(part: object) -> list[object]:
    """List what a function or a callable object refers to. Other objects, such as tokenizers, are not looked into."""
    if isinstance(part, list | tuple):
        return list(part[:_MOST_ITEMS])
    if isinstance(part, functools.partial):
        return [part.func, *part.args, *part.keywords.values()]
    if isinstance(part, types.MethodType):
        return [part.__self__, part.__func__, *getattr(part.__self__, "__dict__", {}).values()]
    if isinstance(part, types.FunctionType):
        found = [part.__globals__.get(name) for name in _global_names(part.__code__)]
        for cell in part.__closure__ or ():
            with contextlib.suppress(ValueError):  # the variable has no value yet
                found.append(cell.cell_contents)
        return [*found, *(part.__defaults__ or ())]
    if isinstance(part, type):
        return [vars(part).get("__init__")]
    return list(getattr(part, "__dict__", {}).values()) if callable(part) else []


@functools.lru_cache(256)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    return tuple(each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
