"""Where the rows of a `Runs` come from: a capture, a log or a file. Their searches are built on demand."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from beamviz.analysis.diagnose.case import Case
from beamviz.answers.line import Line
from beamviz.api.search import Search
from beamviz.backends.server.connection import ServerError
from beamviz.backends.server.server import Server

#: The end of the notice of a served run whose search has another text than the client got.
NOT_FOLLOWED = "could not be followed exactly, token by token."


class NotAllowed(ValueError):
    """A row's search needs requests that may cost money, and the user has not allowed any."""


class RunSource(Protocol):
    """The rows of a `Runs`, by their index."""

    def __len__(self) -> int: ...

    def lines(self) -> list[Line]:
        """Describe every row, without building its search."""
        ...

    def notices(self) -> tuple[str, ...]:
        """Say which calls are missing from the rows."""
        ...

    def missed_calls(self) -> int:
        """Count the calls that are missing from the rows. Each notice stands for at least one."""
        return len(self.notices())

    def open(self, index: int) -> Search:
        """Build a row's finished search, or raise an error that says why that cannot be done."""
        ...

    def case(self, index: int) -> Case:
        """Give what a row's own output shows, with no search and no request, or raise a `ValueError`."""
        raise ValueError("It has no search.")

    def is_served(self, index: int) -> bool:
        """Whether a row is a server's reply. Such a row can pass on that reply alone."""
        return False

    def server(self, index: int) -> Server | None:
        """Give the server to which `open` sends requests for a row, if it sends any."""
        return None

    def open_without_server(self, index: int) -> Search:
        """Build the search of a row that has a `server` from its reply alone, or raise a `ValueError`."""
        raise ValueError("It has no server.")


class RowSearches:
    """Builds the search of each row of a `source` once."""

    def __init__(self, source: RunSource) -> None:
        self.source = source
        self.lock = threading.RLock()
        self._searches: dict[int, Search] = {}
        self._from_replies: dict[int, Search] = {}  # these stand in until their server can be asked

    def built(self) -> dict[int, Search]:
        """Give the searches that have been built so far, by their row."""
        return self._from_replies | self._searches

    def open(self, index: int) -> Search:
        """Return a row's search, and build it if this is the first time. Its notices are not issued as warnings."""
        with self.lock:
            if index not in self._searches:
                with _naming_run(index):
                    self._searches[index] = self.source.open(index)
            return self._searches[index]

    def open_without_requests(self, index: int) -> Search:
        """Do what `open` does, but where that would ask a server, use only what the row's reply holds."""
        with self.lock:
            if index in self._searches or self.source.server(index) is None:
                return self.open(index)
            if index not in self._from_replies:
                with _naming_run(index):
                    self._from_replies[index] = self.source.open_without_server(index)
            return self._from_replies[index]

    def open_or_read(self, index: int) -> Search:
        """Open a row on its server or, if that cannot be asked for good, from the log-probabilities of its reply."""
        try:
            return self.open(index)
        except (ValueError, ServerError) as error:
            if self.source.server(index) is None or (isinstance(error, ServerError) and error.is_temporary):
                raise
            try:
                search = self.open_without_requests(index)
            except ValueError:
                raise error from error.__cause__
            reason = error.__cause__ or error
            search.record.notice(f"This run has only what its reply holds, since the server was not asked. {reason}")
            return search


@contextmanager
def _naming_run(index: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError) as error:  # an IndexError would end a loop silently
        raise ValueError(f"Run {index} cannot be stepped. {error}") from error
