"""`Line`, what the table of captured runs shows for one of them. A file of runs holds it too."""

from dataclasses import dataclass, field
from typing import Any

from beamviz.text.words import clip, visible


@dataclass(frozen=True)
class Line:
    """One run in the table.

    `output` is the first of the run's texts, and `outputs` is their number. `problem` says why the run cannot be
    stepped, if it cannot. `flags` names the symptoms that were seen without a rerun.
    """

    prompt: str
    output: str | None
    outputs: int
    problem: str | None
    notices: tuple[str, ...]
    flags: tuple[str, ...] = ()
    #: The output with its special tokens, which a table shows if there is nothing else.
    spelled: str = ""
    #: The file and the line of the user's program that made the call.
    location: str = ""
    #: All that the model was given, where `prompt` has only a request's last message. Older files do not have it.
    whole_prompt: str | None = None
    #: Every output as the caller got it, with any tool calls. It is empty if none can be read.
    received: tuple[str, ...] = ()
    #: The reasoning that a server gave apart from each output.
    reasoning: tuple[str, ...] = ()
    #: The call's own settings, in the form in which a file holds them.
    settings: dict[str, Any] = field(default_factory=dict)

    def shown_prompt(self, cells: int) -> str:
        """The prompt's end, which is where the prompts of one script differ."""
        return clip(visible(self.prompt.strip())[::-1], cells)[::-1]

    def shown_output(self, cells: int) -> str:
        """The output's beginning."""
        more = f" (+{self.outputs - 1} more)" if self.outputs > 1 else ""
        if self.output is None:
            return ""
        return (clip(visible(self.output or self.spelled), cells) or "∅") + more

    @property
    def note(self) -> str:
        """Why the run cannot be stepped or, if it can, its flags and notices."""
        flags = [f"⚠ {', '.join(self.flags)}"] if self.flags else []
        return f"Cannot be stepped. {self.problem}" if self.problem else " ".join([*flags, *self.notices])
