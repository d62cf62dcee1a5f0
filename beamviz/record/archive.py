"""Convert records to and from the contents of a saved file, which are a JSON document and named arrays.

docs/file-format.md describes the layout, and `container` wraps it in a safetensors file. A file may come from anywhere,
so reading checks the type of each value with msgspec, and that the parts are consistent.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from beamviz.answers.explanation import Explanation
from beamviz.record.answers_archive import answer_data, read_answer
from beamviz.record.container import VERSION, Arrays, Document, pack, typed
from beamviz.record.description import ModelDescription
from beamviz.record.entries import ENTRY, TOP_LOGPROB, End, Fate, Frontier, is_real
from beamviz.record.migration import from_version_1, from_version_2, from_version_3, levels
from beamviz.record.record import CapturedOutput, Execution, Prompt, Record, Steering, TreeShape
from beamviz.record.settings import Setting, Settings, check_values
from beamviz.record.step import Step
from beamviz.record.vocabulary import Vocabulary, WordList
from beamviz.store.tree import PrefixTree
from beamviz.text.code import Unsaved, describe_code, is_plain

#: The structured arrays of a step, by their names in the file. "outlook" holds the top log-probabilities.
_TABLES = {"entries": ENTRY, "rows": ENTRY, "pool": ENTRY, "outlook": TOP_LOGPROB}
_PROMPT_FIELDS = ("kind", "text", "start", "encoder_decoder", "ignored_keywords")
#: The attributes of a `CapturedOutput`, a `Record` and a `Step` that a file holds as they are, with their types.
_CAPTURED_FIELDS: dict[str, Any] = {"row": int, "batch": int, "training": bool, "returned": str | None, "filler": int}
_BRANCH_FIELDS: dict[str, Any] = {
    "name": str,
    "position": int,
    "departs_at": int | None,
    "invalid_at": int | None,
    "changes_prompt": bool,
    "notices": tuple[str, ...],
}
_STEP_FIELDS: dict[str, Any] = {
    "depth": int,
    "cut": float | None,
    "margin": float | None,
    "close_call": str | None,
    "stop_reason": str | None,
    "rules": tuple[str, ...],
}


@dataclass(frozen=True)
class Archive:
    """Everything that is saved for one prompt.

    Attributes
    ----------
    records
        The record of each branch. A parent comes before its forks.
    current
        The index of the branch that `save` was called on, or None if that branch has another prompt.
    model_probe
        Facts and log-probabilities by which `load` recognises the model. It is ``fingerprint`` in the file.
    description
        The model's description. Of saved runs, only the first with each model has it.
    numbers
        The place of each branch among those of all the prompts. Older files do not have them.
    """

    records: list[Record]
    current: int | None
    model_probe: Document
    description: ModelDescription | None = None
    numbers: tuple[int, ...] = ()

    def described_as(self, description: ModelDescription | None) -> "Archive":
        """Give an archive that was read from a file, and each of its records, the description of their model."""
        for record in self.records:
            record.saved_description = description
        return replace(self, description=description)


def to_bytes(archives: list[Archive]) -> bytes:
    """Return the contents of a file that holds these archives, one for each prompt."""
    return pack(*write_archives(archives))


def write_archives(archives: list[Archive]) -> tuple[Document, Arrays]:
    """Convert the archives of one search into a document and arrays."""
    document, arrays = _write_archive(archives[0])
    document["more"] = []
    for index, archive in enumerate(archives[1:]):
        more_document, more_arrays = _write_archive(archive)
        document["more"].append(more_document)
        arrays |= {f"more.{index}.{name}": array for name, array in more_arrays.items()}
    return document, arrays


def _write_archive(archive: Archive) -> tuple[Document, Arrays]:
    first = archive.records[0]
    prompt = first.prompt
    nodes = first.tree.map.values()
    # The first node is the root, which is rebuilt from the prompt on loading.
    arrays = {f"nodes.{name}": nodes[name].numpy()[1:] for name in ("parent", "token", "depth", "log_prob")}
    arrays |= {f"inputs.{name}": array for name, array in prompt.inputs.items()}
    if prompt.audio is not None:
        arrays["audio"] = np.frombuffer(prompt.audio, np.uint8)
    if captured := prompt.captured:
        arrays |= {"captured.sequences": captured.sequences, "captured.random_state": captured.random_state}
    for index, record in enumerate(archive.records):
        arrays |= _step_arrays(record.steps[record.fork_at :], f"branches.{index}")
    prompt_fields = {name: getattr(prompt, name) for name in _PROMPT_FIELDS}
    document = {
        "version": VERSION,
        "prompt": prompt_fields | {"template_keywords": encode_value(prompt.template_keywords)},
        "captured": captured and {name: getattr(captured, name) for name in _CAPTURED_FIELDS},
        "messages": encode_value(prompt.messages),
        "vocabulary": _write_vocabulary(archive.records),
        "branches": [_write_branch(record, archive.records) for record in archive.records],
        "numbers": archive.numbers,
        "current": archive.current,
        "fingerprint": archive.model_probe,
        "model": archive.description and asdict(archive.description),
    }
    return document, arrays


def read_archives(document: Document, arrays: Arrays) -> list[Archive]:
    """The inverse of `write_archives`. Call it inside `reporting_damage`."""
    archives = [_read_archive(document, arrays)]
    for index, more_document in enumerate(document.get("more", [])):
        archives.append(_read_archive(more_document, _with_prefix(arrays, f"more.{index}.")))
    _require(sum(archive.current is not None for archive in archives) == 1, "the saved branch is missing")
    return archives


@contextmanager
def reporting_damage(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn whatever reading a damaged file raises into a `ValueError` that says what is wrong with it."""
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError, RuntimeError) as error:
        raise ValueError(
            f"{path} is corrupt: its parts do not fit together ({type(error).__name__}: {error})."
        ) from error


def _with_prefix(arrays: Arrays, prefix: str) -> Arrays:
    """Return the arrays whose names start with `prefix`, under the rest of their names."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def _write_explanation(explanation: Explanation) -> Document:
    """Convert an explanation to a dictionary that can be written as JSON."""
    fixes = [
        {"settings": {name: encode_value(value) for name, value in fix.settings.items()}, "sentence": fix.sentence}
        for fix in explanation.fixes
    ]
    return vars(explanation) | {"fixes": fixes}


def _read_explanation(saved: Document) -> Explanation:
    explanation = typed(saved, Explanation)
    for fix in explanation.fixes:
        fix.settings.update({name: _decode_value(value) for name, value in fix.settings.items()})
    return explanation


def encode_value(value: object) -> Any:
    """Convert a setting's value to something that JSON can hold.

    Every JSON object in the result is a tag: ``{"dict": pairs}``, ``{"float": "-inf"}`` or ``{"code": name}``. A dict
    is written as a list of pairs so that its keys may be tuples.
    """
    if not is_plain(value):
        return {"code": describe_code(value)}
    if isinstance(value, dict):
        return {"dict": encode_value(list(value.items()))}
    if isinstance(value, list | tuple):
        return [encode_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return value


def _decode_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode_value(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "dict" in value:
        return {tuple(key) if isinstance(key, list) else key: item for key, item in _decode_value(value["dict"])}
    if "float" in value:
        return float(value["float"])
    return Unsaved(str(value["code"]))


def _tables(step: Step) -> Arrays:
    """Return a step's arrays under their names in the file, in the order of `_TABLES`."""
    return {
        "entries": step.entries,
        "rows": step.frontier.rows,
        "pool": step.frontier.pool,
        "outlook": step.top_logprobs,
    }


def _step_arrays(steps: list[Step], prefix: str) -> Arrays:
    """Join the arrays of all steps end to end. The ``sizes`` array says how to split them again."""
    sizes = [[*map(len, _tables(step).values()), len(step.random_state)] for step in steps]
    arrays = {
        f"{prefix}.sizes": np.array(sizes, np.int64).reshape(-1, len(_TABLES) + 1),
        f"{prefix}.random_state": np.concatenate([np.zeros(0, np.uint8), *(step.random_state for step in steps)]),
    }
    for table, dtype in _TABLES.items():
        joined = np.concatenate([np.zeros(0, dtype), *(_tables(step)[table] for step in steps)])
        arrays |= {f"{prefix}.{table}.{field}": joined[field] for field in dtype.names or ()}
    return arrays


def _write_branch(record: Record, records: list[Record]) -> Document:
    return {
        **{name: getattr(record, name) for name in _BRANCH_FIELDS},
        "parent": None if record.parent is None else records.index(record.parent),
        "fork_at": record.fork_at,
        "settings": {name: [encode_value(setting.value), setting.origin] for name, setting in record.settings.items()},
        "steering": asdict(record.steering),
        "execution": asdict(record.execution),
        "shape": asdict(record.shape),
        "steps": [
            {name: getattr(step, name) for name in _STEP_FIELDS} | {"evicted": list(map(str, step.evicted))}
            for step in record.steps[record.fork_at :]
        ],
        "explanations": list(map(_write_explanation, record.explanations)),
        "answers": list(map(answer_data, record.answers)),
        "twins": [[str(key), str(better)] for key, better in record.look_alikes.items()],
        "bounded": list(map(str, sorted(record.bounded))),
    }


def _write_vocabulary(records: list[Record]) -> Document:
    """Save the bytes of every recorded token and the texts of the results, so that loading needs no tokenizer."""
    first = records[0]
    vocabulary = first.vocabulary
    if isinstance(vocabulary, WordList):
        return {"words": [vocabulary.name(token)[1:] for token in sorted(vocabulary.pieces)]}
    used = {*first.tree.map.column("token")[1:].tolist(), *first.prompt.start}
    used.update(first.prompt.inputs.get("input_ids", np.zeros(0)).ravel().tolist())
    texts: dict[tuple[int, ...], str] = {}
    for record in records:
        used.update(*(step.top_logprobs["token"].tolist() for step in record.steps[record.fork_at :]))
        used.update(*(explanation.tokens for explanation in record.explanations))
        texts |= {result.tokens: result.text for result in record.results(len(record.steps))}
    pieces = {token: vocabulary.piece(token) for token in sorted(used)}
    return {
        "pieces": [[token, piece.hex()] for token, piece in pieces.items() if token in vocabulary.pieces],
        "special": sorted(vocabulary.special & used),
        "trims": vocabulary.trims,
        "texts": list(texts.items()),
    }


def _read_vocabulary(saved: Document) -> Vocabulary:
    if "words" in saved:
        return WordList(saved["words"])
    pieces = {int(token): bytes.fromhex(piece) for token, piece in saved["pieces"]}
    texts = {tuple(tokens): str(text) for tokens, text in saved["texts"]}
    return Vocabulary(pieces, saved["special"], bool(saved["trims"]), texts)


def _read_archive(document: Document, arrays: Arrays) -> Archive:
    if document["version"] < 3:
        from_version_2(document)  # it touches nothing that the conversion from version 1 below does
    if document["version"] < 4:
        from_version_3(document)
    saved = document["prompt"]
    prompt = Prompt(
        kind=str(saved["kind"]),
        text=str(saved["text"]),
        start=tuple(map(int, saved["start"])),
        inputs=_with_prefix(arrays, "inputs."),
        encoder_decoder=bool(saved["encoder_decoder"]),
        messages=_decode_value(document["messages"]),
        audio=arrays["audio"].tobytes() if "audio" in arrays else None,
        captured=_read_captured(document.get("captured"), arrays),
        template_keywords=dict(_decode_value(saved["template_keywords"])),
        ignored_keywords=tuple(map(str, saved["ignored_keywords"])),
    )
    tree = PrefixTree()
    root = tree.add_root(prompt.identity)
    if document["version"] == 1:
        from_version_1(document, arrays, root)
    # The nodes' keys are not saved. They are computed again, one depth at a time, so a tree that loads is consistent.
    for level in levels(arrays["nodes.depth"]):
        tree.add(arrays["nodes.parent"][level], arrays["nodes.token"][level], arrays["nodes.log_prob"][level])
    vocabulary = _read_vocabulary(document["vocabulary"])
    records: list[Record] = []
    for index, branch in enumerate(document["branches"]):
        record = _read_branch(branch, Record(tree, root, prompt, vocabulary, *_read_setup(branch)), records)
        _read_steps(record, branch["steps"], arrays, f"branches.{index}")
        _require(0 <= record.position <= len(record.steps), "the cursor is past the last step")
        _require(record.invalid_at in (None, len(record.steps)), "the step with invalid scores is not the last")
        records.append(record)
    _require(document["current"] in (None, *range(len(records))), "the saved branch is missing")
    numbers = typed(document.get("numbers", []), tuple[int, ...])
    _require(len(numbers) in (0, len(records)), "the numbers do not fit the branches")
    archive = Archive(records, document["current"], dict(document["fingerprint"]), numbers=numbers)
    return archive.described_as(typed(document["model"], ModelDescription)) if document.get("model") else archive


def _read_captured(saved: Document | None, arrays: Arrays) -> CapturedOutput | None:
    if saved is None:
        return None
    fields = {name: typed(saved[name], kind) for name, kind in _CAPTURED_FIELDS.items() if name in saved}
    captured = CapturedOutput(arrays["captured.sequences"], random_state=arrays["captured.random_state"], **fields)
    _require(captured.sequences.ndim == 2 and 0 <= captured.row < captured.batch, "the captured call has no such row")
    return captured


def _read_setup(branch: Document) -> tuple[Settings, Execution, TreeShape]:
    """Read the parts of a branch that are needed to construct its `Record`."""
    settings = Settings(
        {name: Setting(_decode_value(value), str(origin)) for name, (value, origin) in branch["settings"].items()}
    )
    check_values({name: setting.value for name, setting in settings.items() if not isinstance(setting.value, Unsaved)})
    _require(settings.keys() >= {"num_beams", "strategy", "length_penalty"}, "settings are missing")
    return settings, typed(branch["execution"], Execution), typed(branch["shape"], TreeShape)


def _read_branch(branch: Document, record: Record, earlier: list[Record]) -> Record:
    """Fill in the rest of `record` except its own steps, and attach it to its parent among the `earlier` records."""
    record.steering = typed(branch["steering"], Steering)
    if branch["parent"] is not None:
        record.attach(earlier[branch["parent"]], typed(branch["fork_at"], int))
    _require(len(record.steps) == branch["fork_at"], "a fork starts past its parent's last step")
    return replace(
        record,
        **{name: typed(branch[name], kind) for name, kind in _BRANCH_FIELDS.items() if name in branch},
        look_alikes=dict(typed(branch["twins"], list[tuple[int, int]])),
        bounded=typed(branch.get("bounded", []), frozenset[int]),
        explanations=list(map(_read_explanation, branch["explanations"])),
        answers=list(map(read_answer, branch.get("answers", ()))),
    )


def _read_steps(record: Record, steps: list[Document], arrays: Arrays, prefix: str) -> None:
    """Append a branch's own steps to `record`, after those that it shares with its parent."""
    step_arrays = _split_step_arrays(record.tree, len(steps), arrays, prefix)
    # `np.split` gives one empty part even if there are no steps, so the lengths need agree only if there are some.
    for saved, entries, rows, pool, top_logprobs, random_state in zip(steps, *step_arrays, strict=bool(steps)):
        number = len(record.steps) + 1
        last_rule = max(entries["rule"].max(initial=-1), top_logprobs["rule"].max(initial=-1))
        _require(last_rule < len(saved["rules"]), "a rule is unknown")
        min_depth = number if record.shape.by_depth else 1
        _require(saved["depth"] in range(min_depth, number + 1), "a step is out of order")
        _require(bool((entries["depth"] == saved["depth"]).all()), "an entry is in the wrong step")
        step = Step(
            number=number,
            **{name: typed(saved[name], kind) for name, kind in _STEP_FIELDS.items()},
            evicted=typed(saved["evicted"], tuple[int, ...]),
            entries=entries,
            top_logprobs=top_logprobs,
            frontier=Frontier(rows, pool),
            random_state=random_state,
            tree=record.tree,
            counted=record.shape.samples,
        )
        record.steps.append(step)


def _split_step_arrays(tree: PrefixTree, step_count: int, arrays: Arrays, prefix: str) -> list[list[np.ndarray]]:
    """Check and undo `_step_arrays`. For each of `_TABLES` and then the random state, list the part of each step."""
    sizes = arrays[f"{prefix}.sizes"]
    sizes_fit = sizes.shape == (step_count, len(_TABLES) + 1) and bool((sizes >= 0).all())
    _require(sizes_fit, "the sizes do not fit the steps")
    joined = [_read_table(arrays, f"{prefix}.{name}", dtype) for name, dtype in _TABLES.items()]
    for table in joined:
        if table.dtype == ENTRY:
            _check_entries(tree, table)
    joined.append(arrays[f"{prefix}.random_state"])
    _require(list(map(len, joined)) == sizes.sum(0).tolist(), "the tables do not fit their sizes")
    return [np.split(table, ends[:-1]) for table, ends in zip(joined, sizes.cumsum(0).T, strict=True)]


def _check_entries(tree: PrefixTree, entries: np.ndarray) -> None:
    nodes = entries[is_real(entries) | (entries["fate"] == Fate.BANNED)]  # a filler need not be in the tree
    depths = tree[nodes["key"]]["depth"].numpy()
    _require(bool((depths == nodes["depth"]).all()), "an entry is at the wrong depth")
    _require(bool((entries["fate"] < len(Fate)).all() and (entries["end"] < len(End)).all()), "a fate is unknown")


def _read_table(arrays: Arrays, prefix: str, dtype: np.dtype) -> np.ndarray:
    """Put a structured array together again from its columns, which are saved one by one."""
    columns = {field: arrays[f"{prefix}.{field}"] for field in dtype.names or ()}
    table = np.zeros(len(columns["rule"]), dtype)
    for field, column in columns.items():
        _require(column.shape == table.shape and column.dtype == dtype[field], f"{prefix}.{field} has the wrong form")
        table[field] = column
    return table


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
