"""The context of beamviz's own calls to `generate`."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from beamviz.models.subject import Subject

_locks: "weakref.WeakKeyDictionary[Any, threading.RLock]" = weakref.WeakKeyDictionary()


@contextmanager
def own_call(subject: Subject) -> Iterator[None]:
    """One at a time for each model, since PEFT and a few architectures write to the model during a call."""
    lock = nullcontext() if subject.is_function else _locks.setdefault(subject.model, threading.RLock())
    with lock, subject.kind.calling():
        yield
