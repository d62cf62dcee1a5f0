"""Write the `generate` call that matches a search as Python code, which the user can paste into a program."""

from typing import Any

import numpy as np

from beamviz.backends.hf.inputs import TENSOR_SETTINGS, modality_of_prompt
from beamviz.backends.hf.resolve import generate_keywords
from beamviz.record.record import Record
from beamviz.record.settings import CODE
from beamviz.strategies.choice import NoEquivalent, equivalent_settings
from beamviz.text.code import as_code, describe_code, is_plain


def generate_call(record: Record) -> str:
    """Return Python code that reproduces the search, or a comment that says why no call to `generate` does."""
    try:
        if record.execution.function:
            raise NoEquivalent("the model is a plain function, which has no generate method")
        if record.execution.is_served:
            raise NoEquivalent("the model ran on a server")
        settings = equivalent_settings(record)
    except NoEquivalent as cause:
        return f"# No generate call reproduces this search: {cause}."
    keywords = generate_keywords(settings)
    if settings.choices is not None:  # the user's own variables stand for what has no literal
        keywords["logits_processor"] = [*settings.logits_processor, settings.choices]
    modality = modality_of_prompt(record.prompt)
    if modality.returns_n_best and settings.num_beams > 1:
        keywords.setdefault("num_return_sequences", settings.num_beams)
    lines = [f"# {name}: {describe_code(value)!r}" for name, value in keywords.items() if not is_plain(value)]
    lines.append(modality.inputs_code(record.prompt))
    if (call := record.prompt.captured) and call.batch > 1 and any(keywords.get(name) for name in CODE):
        lines.append(f"# Your code saw this prompt as number {call.row} of a batch of {call.batch}; here it is alone.")
    if settings.do_sample and record.drawing_as:
        lines.append("# The captured call drew from its program's random numbers, so this one writes other samples.")
    elif settings.do_sample:
        lines.append(f"torch.manual_seed({settings.value('seed')})")
    arguments = [f"{name}={_argument(name, value)}" for name, value in keywords.items()]
    if settings.stop_strings:
        arguments.append("tokenizer=tokenizer")
    return "\n".join([*lines, f"output = model.generate(**inputs, {', '.join(arguments)})"])


def _argument(name: str, value: Any) -> str:
    """Write a keyword's value. An object that has no literal is written as a variable named after the keyword."""
    if name in TENSOR_SETTINGS and value is not None:
        return f"torch.tensor({np.reshape(value, TENSOR_SETTINGS[name]).tolist()}, device=model.device)"
    return as_code(value) if is_plain(value) else name
