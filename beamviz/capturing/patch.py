"""Patch `GenerationMixin.generate` while any capture is open.

Every model, wrapper and pipeline calls that method in the end. These are patched too:

- `LogitsProcessorList`, to keep a call's scores;
- `apply_chat_template`, to learn which tools a prompt was rendered with;
- the call of a pipeline, to learn what it returned, and PEFT's `load_adapter`, to learn where an adapter's files are;
- `generate_batch`, only to say that it was not captured;
- the method through which the clients of ``openai`` send requests, if that package is installed.

torch and transformers read environment variables when they are imported, and a script may set those first. So this
module imports neither, and each library is patched once it has been imported.
"""

import copy
import functools
import inspect
import os
import tempfile
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import wrapt

from beamviz.backends.not_captured import is_internal_call, not_captured
from beamviz.backends.server.clients import own_clients
from beamviz.capturing.openai_calls import ServedCall
from beamviz.capturing.renderings import RecentRenderings
from beamviz.capturing.stacks import is_working, location_in_users_code
from beamviz.capturing.truncation import Truncation

if TYPE_CHECKING:
    from beamviz.capturing.call import CapturedCall, Fingerprints
    from beamviz.capturing.scores import ScoreLog

#: An object, the name of one of its attributes, and the function that wraps that attribute.
_Patch = tuple[Any, str, Callable[..., Any]]


@dataclass(eq=False)
class CallLog:
    """What a capture collects.

    Attributes
    ----------
    calls
        The calls that have not yet been taken out as rows.
    missed
        How many calls could not be recorded, by a sentence that says why.
    before_generate
        It is given the model of each call, before that call.
    """

    calls: deque["CapturedCall | ServedCall"] = field(default_factory=deque)
    missed: Counter[str] = field(default_factory=Counter)
    fingerprints: "Fingerprints" = field(default_factory=dict)
    before_generate: Callable[[Any], None] = lambda model: None


@dataclass(frozen=True, eq=False)
class _Capture:
    """An open ``with`` block: the log that it fills, and the process and the thread that opened it.

    Another process cannot reach the log, so it adds a byte to the file `tally` for each of its calls.
    """

    log: CallLog
    tally: str
    process: int | None
    thread: threading.Thread
    earlier_threads: frozenset[threading.Thread]  # other threads that were already running, whose calls are ignored
    calling_threads: set[threading.Thread] = field(default_factory=set)
    renderings: RecentRenderings = field(default_factory=RecentRenderings)
    truncation: Truncation = field(default_factory=Truncation)


_EARLIER_THREAD = "It came from a thread that was running before the block. Start the thread or its pool inside it."
_LATER_THREAD = "It may yet come from a thread that was still running at the end of the block. Join that thread first."
_OTHER_PROCESS = "It was made in another process. Check that process by itself, or make the call in this one."
_CONTINUOUS_BATCHING = "It went to generate_batch, whose continuous batching cannot be stepped. Call generate."
_RESPONSES_API = "It went to the Responses API. Call chat.completions or completions."

_lock = threading.RLock()
_active_captures: list[_Capture] = []
_patches: list[_Patch] = []  # of the libraries that have been imported
_sampling_calls: set["CapturedCall"] = set()  # those that are running now
_pipeline_calls: ContextVar["list[CapturedCall] | None"] = ContextVar("pipeline_calls", default=None)
_score_log: ContextVar["ScoreLog | None"] = ContextVar("score_log", default=None)


@contextmanager
def capturing_into(log: CallLog) -> Iterator[str]:
    """Append each call that is made in the block to a log, and yield the path for `count_calls_in`.

    That covers this thread, and any thread that starts while the block is open, such as the one that a streamer needs.
    """
    thread = threading.current_thread()
    handle, tally = tempfile.mkstemp(prefix="beamviz-")
    os.close(handle)
    capture = _Capture(log, tally, os.getpid(), thread, frozenset(threading.enumerate()) - {thread})
    try:
        _open(capture)
        yield tally
    finally:
        with _lock:
            _active_captures[:] = [other for other in _active_captures if other is not capture]
            _update_patches()
        if capture.process == os.getpid():
            log.missed += Counter({_OTHER_PROCESS: os.path.getsize(tally)})
            os.remove(tally)
            silent = set(threading.enumerate()) - capture.earlier_threads - capture.calling_threads - {thread}
            log.missed += Counter({_LATER_THREAD: sum(map(is_working, silent))})


def count_calls_in(tally: str) -> None:
    """Have this whole process tell the capture of another process about each call that it makes."""
    _open(_Capture(CallLog(), tally, None, threading.current_thread(), frozenset()))


def _open(capture: _Capture) -> None:
    _watch_imports()
    with _lock:
        _active_captures.append(capture)
        _update_patches()


@functools.cache
def _watch_imports() -> None:
    def add_patches(module: Any) -> None:
        with _lock:
            _patches.extend(_PATCHES_OF[module.__name__](module))
            _update_patches()

    for name in _PATCHES_OF:
        wrapt.register_post_import_hook(add_patches, name)


def _update_patches() -> None:
    """Apply the patches if any capture is open, and undo them otherwise."""
    for owner, name, patched in _patches:
        method = getattr(owner, name)
        if _active_captures and not _is_patched(method):
            setattr(owner, name, patched(method))
        elif not _active_captures and _is_patched(method):
            setattr(owner, name, method.__wrapped__)


def _holder_of_generate(mixin: Any) -> tuple[object, str]:
    """Find the place that every reference to `generate` leads through, as an object and the name of its attribute.

    A program may have fetched ``model.generate`` before the capture began, as Unsloth does, so it is not enough to
    replace the method. But the method is a decorator around the real function, which it holds in a closure.
    """
    holder: tuple[object, str] = (mixin, "generate")
    function = mixin.generate
    while (inner := getattr(function, "__wrapped__", None)) is not None:
        for cell in getattr(function, "__closure__", None) or ():
            if cell.cell_contents is inner:
                holder = (cell, "cell_contents")
        function = inner
    return holder


def _method(kind: type, name: str) -> tuple[type, str]:
    """Find the class that defines a method, so that undoing a patch leaves no copy of it in a subclass."""
    return next(base for base in kind.__mro__ if name in vars(base)), name


_PATCHES_OF: dict[str, Callable[[Any], list[_Patch]]] = {
    "transformers.generation.utils": lambda module: [
        (*_holder_of_generate(module.GenerationMixin), _patched_generate),
        (*_method(module.GenerationMixin, "generate_batch"), _patched_generate_batch),
        (module.LogitsProcessorList, "__call__", _patched_processors),
    ],
    "transformers.tokenization_utils_base": lambda module: [
        (module.PreTrainedTokenizerBase, "apply_chat_template", _patched_template),
        (module.PreTrainedTokenizerBase, "__call__", _patched_tokenizer),
        (module.PreTrainedTokenizerBase, "encode", _patched_tokenizer),
    ],
    "transformers.models.whisper.feature_extraction_whisper": lambda module: [
        (
            module.WhisperFeatureExtractor,
            "__call__",
            functools.partial(_patched_preprocessor, Truncation.note_extractor),
        )
    ],
    "transformers.processing_utils": lambda module: [(module.ProcessorMixin, "apply_chat_template", _patched_template)],
    "transformers.pipelines.base": lambda module: [(module.Pipeline, "__call__", _patched_pipeline)],
    "peft.peft_model": lambda module: [(module.PeftModel, "load_adapter", _patched_load_adapter)],
    "openai": lambda module: [
        (*_method(module.OpenAI, "request"), _patched_request),
        (*_method(module.AsyncOpenAI, "request"), _patched_async_request),
    ],
}


def _is_patched(method: object) -> bool:
    return getattr(getattr(method, "__code__", None), "co_filename", None) == __file__


def _captures_of_this_thread() -> list[_Capture]:
    """Find the captures that this thread opened or, if it opened none, those that were open when it started."""
    thread = threading.current_thread()
    captures = [capture for capture in _active_captures if capture.process == os.getpid()]
    opened_here = [capture for capture in captures if capture.thread is thread]
    return opened_here or [capture for capture in captures if thread not in capture.earlier_threads]


def _captures_for_call() -> list[_Capture]:
    """Find the captures that record a call which is being made. Tell any other capture that it misses one."""
    captures = _captures_of_this_thread()
    for capture in captures:
        capture.calling_threads.add(threading.current_thread())
    for capture in list(_active_captures):
        if capture.process != os.getpid():
            with suppress(OSError), open(os.open(capture.tally, os.O_WRONLY | os.O_APPEND), "wb") as file:
                file.write(b".")
        elif not captures:
            _note_missed([capture], _EARLIER_THREAD)
    return captures


def _patched_template(original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def apply_chat_template(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        with suppress(Exception):  # the user's program must go on, even if the tools then stay unknown
            tools = kwargs.get("tools") or signature.bind(self, *args, **kwargs).arguments.get("tools")
            with _lock:
                for capture in _captures_of_this_thread():
                    capture.renderings.add(self, tools, result)
        return result

    return apply_chat_template


def _patched_preprocessor(note: Callable[..., None], original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def preprocess(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        with suppress(Exception):  # the user's program must go on, whatever form its input has
            arguments = dict(zip(signature.parameters, (self, *args), strict=False)) | kwargs
            for capture in _captures_of_this_thread():
                note(capture.truncation, original, arguments, result)
        return result

    return preprocess


def _patched_tokenizer(original: Callable[..., Any]) -> Callable[..., Any]:
    return _patched_preprocessor(Truncation.note_tokenizer, original)


def _patched_pipeline(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call_pipeline(*args: Any, **kwargs: Any) -> Any:
        calls: list[CapturedCall] = []
        token = _pipeline_calls.set(calls)
        try:
            result = original(*args, **kwargs)
        finally:
            _pipeline_calls.reset(token)
        if calls:
            from beamviz.capturing.call import note_pipeline

            note_pipeline(calls, kwargs, result)
        return result

    return call_pipeline


def _patched_load_adapter(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def load_adapter(self: Any, model_id: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        from beamviz.backends.hf.files import adapter_sources

        source = os.path.join(model_id, kwargs.get("subfolder") or "").rstrip("/")
        adapter_sources.setdefault(self.get_base_model(), {})[adapter_name] = source
        return original(self, model_id, adapter_name, *args, **kwargs)

    return load_adapter


def _patched_generate_batch(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def generate_batch(*args: Any, **kwargs: Any) -> Any:
        _note_missed(_captures_for_call(), _CONTINUOUS_BATCHING)
        return original(*args, **kwargs)

    return generate_batch


def _patched_processors(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def process(self: Any, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        log = _score_log.get()
        if log is None:
            return original(self, input_ids, scores, **kwargs)
        with _logging_scores_to(None):  # a processor may hold a list of its own
            return log.process(self, original, input_ids, scores, **kwargs)

    return process


def _patched_generate(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        captures = [] if is_internal_call() else _captures_for_call()
        if not captures:
            with not_captured(), _logging_scores_to(None):
                return original(self, *args, **kwargs)
        from beamviz.capturing.call import CapturedCall

        outermost = captures[0]  # it has seen the most
        outermost.log.before_generate(self)
        call = CapturedCall(self, original, args, kwargs, outermost.log.fingerprints)
        call.renderings, call.truncation = outermost.renderings.latest, copy.copy(outermost.truncation)
        outermost.truncation.calls += 1
        if (of_pipeline := _pipeline_calls.get()) is not None:
            of_pipeline.append(call)
        try:
            for capture in captures:
                capture.log.calls.append(call)
            # Nested calls, such as a draft model's, are not the user's.
            with not_captured(), _logging_scores_to(call.score_log), _watching_generator(call):
                output = original(self, *args, **kwargs)
            call.record_output(output)
        except BaseException as error:
            call.record_error(error)
            raise
        return output

    return generate


def _patched_request(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def request(self: Any, cast_to: type, options: Any, *args: Any, **kwargs: Any) -> Any:
        with _recording_request(self, options) as record:
            return record(original(self, cast_to, options, *args, **kwargs))

    return request


def _patched_async_request(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    async def request(self: Any, cast_to: type, options: Any, *args: Any, **kwargs: Any) -> Any:
        with _recording_request(self, options) as record:
            return record(await original(self, cast_to, options, *args, **kwargs))

    return request


@contextmanager
def _recording_request(client: Any, options: Any) -> Iterator[Callable[[Any], Any]]:
    """Log a request for a completion, and yield a function that notes its result and returns that unchanged."""
    endpoint = str(options.url) if options.method.lower() == "post" and client not in own_clients else ""
    captures = _captures_for_call() if endpoint.endswith(("/completions", "/responses")) else []
    if endpoint.endswith("/responses"):
        _note_missed(captures, _RESPONSES_API)
    if not endpoint.endswith("/completions") or not captures:
        yield lambda result: result
        return
    call = ServedCall.of(client, options, location_in_users_code())
    for capture in captures:
        capture.log.calls.append(call)
    try:
        yield call.keep_result
    except BaseException as error:
        call.keep_error(error)
        raise


def _note_missed(captures: list[_Capture], reason: str) -> None:
    with _lock:
        for capture in captures:
            capture.log.missed[reason] += 1


@contextmanager
def _logging_scores_to(log: "ScoreLog | None") -> Iterator[None]:
    token = _score_log.set(log)
    try:
        yield
    finally:
        _score_log.reset(token)


@contextmanager
def _watching_generator(call: "CapturedCall") -> Iterator[None]:
    """Mark the calls that sample on one device at the same time, since they take each other's random numbers."""
    with _lock:
        for other in _sampling_calls:
            if other.sampling_device == call.sampling_device:
                other.shared_its_generator = call.shared_its_generator = True
        if call.sampling_device is not None:
            _sampling_calls.add(call)
    try:
        yield
    finally:
        with _lock:
            _sampling_calls.discard(call)
