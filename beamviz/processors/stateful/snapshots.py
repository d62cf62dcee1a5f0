"""Keep code as it was before the first step, so that a search can be rewound.

This covers the user's processors and criteria, and a few of ``transformers``' own. The first search to run such code
calls the user's own object, as `generate` would. Anything that needs it later gets a copy of it as it was at the start,
and replays the steps through that copy in order.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from beamviz.processors.stateful.copying import CodeCopy
from beamviz.processors.stateful.inspection import changed_variables, is_shared, state_of
from beamviz.processors.stateful.per_prefix import PerPrefix
from beamviz.record.settings import CODE, Settings
from beamviz.text.code import describe_code


class ProcessorSnapshot:
    """A user's object, and a copy of it that is never called and from which further copies are made.

    `wrap` is applied to every instance before it is called. With ``share_original=False``, the user's object is never
    called either.

    Attributes
    ----------
    whole
        Whether the copy shares no state with the user's object.
    last_state
        The state of the user's object when beamviz last called it, or else at the start.
    variables
        The variables that a call has been seen to change.
    copies
        How many copies have been handed out.
    """

    def __init__(
        self, code: Callable[..., Any], wrap: Callable[[Any], Any] | None = None, *, share_original: bool = True
    ) -> None:
        pristine = CodeCopy(code)
        self.code = code
        self.name = describe_code(code)
        self.wrap = wrap or (lambda instance: instance)
        self.whole = pristine.whole
        self.last_state = state_of(code)
        self.variables: list[str] = []
        self.was_called = False
        self.copies = 0
        self._pristine = pristine.code
        # A copy that is not whole can be changed through what it shares. Its state is kept so that this is noticed.
        self._initial_state = None if pristine.whole else state_of(pristine.code)
        self._original_taken = not share_original

    @property
    def was_touched(self) -> bool:
        """Whether something other than beamviz has changed the user's object."""
        return state_of(self.code) != self.last_state

    def take(self) -> Callable[..., Any]:
        """Return the user's own object to the first caller, if it is unchanged. Otherwise return a copy."""
        was_taken = self._original_taken
        self._original_taken = True
        return self.copy() if was_taken or self.was_touched else self.code

    def copy(self) -> Callable[..., Any]:
        """Return a new copy of the code as it was at the start."""
        if self._initial_state is not None:
            changed = changed_variables(self._initial_state, state_of(self._pristine))
            if changed:
                raise ValueError(
                    f"{self.name} keeps state in {changed[0]}, which cannot be copied, so it cannot be rewound."
                )
        self.copies += 1
        return CodeCopy(self._pristine).code

    def state_words(self) -> str:
        """Say where the code keeps state, as far as that is known, in words that can follow its name."""
        if self.variables:
            return f"keeps state in {', '.join(self.variables[:4])}"
        return "keeps state that cannot be seen"


@dataclass(frozen=True)
class ActiveSnapshot:
    """A snapshot as one branch uses it. The code acts on the steps after the first `since`."""

    snapshot: ProcessorSnapshot
    since: int = 0


#: The snapshots of a branch, by the ``id`` of the user's object.
ActiveSnapshots = Mapping[int, ActiveSnapshot]


def code_in(values: Mapping[str, Any]) -> list[Callable[..., Any]]:
    """List the processors, criteria and other callables among `generate`'s keywords."""
    callables = []
    for name in CODE:
        value = values.get(name) or ()
        items = value if isinstance(value, list | tuple) else [value]
        callables += [item for item in items if callable(item)]
    return callables


def take_snapshots(
    settings: Settings, inherited: ActiveSnapshots, changes: Mapping[str, Any], at: int
) -> ActiveSnapshots:
    """Return the snapshots for a branch that starts after step `at`, reusing the `inherited` ones where possible.

    `changes` are the keywords that the branch changes. If the user has modified an object since its snapshot, it gets a
    new one provided that it is among the `changes`, or that it is known to keep no state.
    """
    passed_again = set(map(id, code_in(changes)))
    snapshots = {}
    for code in code_in(settings.chosen()):
        known = inherited.get(id(code))
        if known and changes and known.snapshot.was_touched:
            is_stateless = known.snapshot.was_called and not known.snapshot.variables
            if is_stateless or id(code) in passed_again:
                known = None
        if known is None:
            snapshots[id(code)] = ActiveSnapshot(ProcessorSnapshot(code), at)
        else:
            snapshots[id(code)] = ActiveSnapshot(known.snapshot, min(known.since, at))
    return snapshots


def with_copies(keywords: Mapping[str, Any], active_snapshots: ActiveSnapshots) -> dict[str, Any]:
    """Return `generate`'s keywords with each callable replaced by a copy of it as it was at the start."""

    def fresh(code: Any) -> Any:
        active = active_snapshots.get(id(code))
        return code if active is None else active.snapshot.wrap(active.snapshot.copy())

    return dict(keywords) | {
        name: list(map(fresh, value)) if isinstance(value, list | tuple) else fresh(value)
        for name, value in keywords.items()
        if name in CODE
    }


class ProcessorInstance:
    """One instance of a snapshot's code, which is called for each step in order. It notes what each call changes.

    Parameters
    ----------
    first_length
        The length of the ids in its first call. Shorter ids belong to steps before the fork that added the code.
    may_call_original
        Whether the instance may be the user's own object.
    build
        Makes the callable from the code; see `Processor.build`.
    """

    def __init__(
        self,
        snapshot: ProcessorSnapshot,
        first_length: int,
        may_call_original: bool,
        build: Callable[[Any], Any] | None = None,
    ) -> None:
        self.snapshot = snapshot
        self._first_length = first_length
        self._may_call_original = may_call_original
        self._build = build
        self._code: Callable[..., Any] | None = None  # taken from the snapshot at the first call
        # As of the latest call: the shape of the ids, the code's state, and how many copies the snapshot had made.
        self._rows = 0
        self._length: int | None = None
        self._state: dict[str, list[Any]] = {}
        self._copies = 0

    def applies(self, ids: Tensor) -> bool:
        """Whether the code acts on the step that has these `ids`."""
        return ids.shape[1] >= self._first_length

    def is_undisturbed(self) -> bool:
        """Whether its state is as its last call left it.

        Copies share whatever could not be copied, so for such code any newer copy counts as a disturbance.
        """
        snapshot = self.snapshot
        if self._code is None:
            return True
        if not snapshot.whole and snapshot.copies != self._copies:
            return False
        return not snapshot.variables or state_of(self._code) == self._state

    def __call__(self, ids: Tensor, scores: Tensor | tuple[Tensor, ...] | None) -> Any:
        snapshot = self.snapshot
        if self._code is None:
            self._code = snapshot.take() if self._may_call_original else snapshot.copy()
            self._call = snapshot.wrap(self._code)
            if self._build is not None:
                self._call = self._build(self._call)
        in_order = self._build is not None or self._length in (None, ids.shape[1] - 1)
        if not in_order and (self.keeps_state_by_row or isinstance(self._code, PerPrefix)):
            raise ValueError(
                f"{snapshot.name} {snapshot.state_words()}, by row, so it must see each step once and in order, "
                "which this strategy does not do."
            )
        before = state_of(self._code)
        try:
            return self._call(ids, scores)
        except Exception as error:
            if not snapshot.variables or isinstance(error, torch.OutOfMemoryError):
                raise
            raise ValueError(
                f"{snapshot.name} raised {error!r:.200} on {ids.shape[0]} rows of {ids.shape[1]} tokens. It "
                f"{snapshot.state_words()}, which breaks when beams are reordered, as generate does, or a banned token "
                "is forced. For beams, pass beamviz.per_prefix(make_processor) in its place."
            ) from error
        finally:
            self._rows, self._length = ids.shape
            self._state = state_of(self._code)
            self._copies = snapshot.copies
            snapshot.variables = list(dict.fromkeys([*snapshot.variables, *changed_variables(before, self._state)]))
            snapshot.was_called = True
            if self._code is snapshot.code:
                snapshot.last_state = self._state

    @property
    def keeps_state_by_row(self) -> bool:
        """Whether the code seems to keep state for each row.

        It does if its latest call had several rows, and a variable that it changes has that many items.
        """
        values = (getattr(self._code, name, None) for name in self.snapshot.variables)
        sized = (x for x in values if isinstance(x, list | dict) or (isinstance(x, Tensor) and x.ndim))
        is_by_row = self._rows > 1 and not isinstance(self._code, PerPrefix)
        return is_by_row and any(len(value) == self._rows for value in sized)

    @property
    def has_independent_copies(self) -> bool:
        """Whether a copy can run beside this instance without either affecting the other."""
        return self.snapshot.whole and not any(map(is_shared, self.snapshot.variables))
