"""Functions and their results as bytes for another process."""

from __future__ import annotations

import copy
import io
import pickle
import sys
import traceback
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from batchflow_lite.parallel.hdf5 import hdf5_opener, is_hdf5
from batchflow_lite.parallel.ordering import ProcessLocal, Unavailable
from batchflow_lite.parallel.process_state import Environment, UserState, library_settings

_LARGE_ARRAY = 2**20
_UNAVAILABLE = -1

# A class from a notebook or a script travels as a copy. These two map the copy back, so that results are
# instances of the caller's own class.
_sent: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_received: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


class Payload(NamedTuple):
    content: bytes
    #: The large arrays, which are set apart so that workers can share one copy.
    arrays: Sequence[Any]


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Not dill's, which swaps `sys.stdout` as it reads a function, and so cannot be used from threads."""

    def __init__(self, file: io.BytesIO, shares_arrays: bool, copies_state: bool) -> None:
        super().__init__(file)
        self.arrays: dict[int, tuple[int, np.ndarray]] = {}
        self.classes: dict[int, type] = {}
        self.user_state = UserState()
        self._shares_arrays = shares_arrays
        self._copies_state = copies_state

    def reducer_override(self, value: Any) -> Any:
        if is_hdf5(value) and (opener := hdf5_opener(value)):
            return opener, ()
        return super().reducer_override(value)

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, type):
            self.classes[id(value)] = value
        if isinstance(value, type | types.FunctionType):
            self.user_state.add(value)
        elif isinstance(value, ProcessLocal) and not self._copies_state:
            return _UNAVAILABLE
        elif self._shares_arrays and _is_large(value):
            return self.arrays.setdefault(id(value), (len(self.arrays), value))[0]
        return None


def _is_large(value: Any) -> bool:
    return type(value) in (np.ndarray, np.memmap) and value.nbytes >= _LARGE_ARRAY and not value.dtype.hasobject


def pack(value: Any, *, shares_arrays: bool = False, copies_state: bool = False) -> Payload:
    """Pickle anything, notebook classes included. Without `copies_state`, pipelines and models stay behind."""
    file = io.BytesIO()
    packer = _Packer(file, shares_arrays, copies_state)
    what = "The work"
    try:
        packer.dump(value)
        for owner, name, setting in packer.user_state:  # which grows as these are pickled
            what = f"The code uses {owner.__name__}.{name}, which"
            packer.dump((owner, name, setting))
        packer.dump(None)
        packer.dump((dict(packer.classes), library_settings() if shares_arrays else None))
    except (TypeError, pickle.PicklingError, RecursionError) as error:
        raise TypeError(
            f"{what} cannot be sent to another process: {error}. "
            "Open files, locks and connections must be made inside the function that uses them."
        ) from error
    _sent.update(packer.classes)
    return Payload(file.getvalue(), [array for _, array in packer.arrays.values()])


def unpack(payload: Payload) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return Unavailable() if number == _UNAVAILABLE else payload.arrays[number]

    unpacker = Unpacker(io.BytesIO(payload.content))
    value = unpacker.load()
    for owner, name, setting in iter(unpacker.load, None):
        setattr(owner, name, setting)
    classes, settings = unpacker.load()
    _received.update({kind: key for key, kind in classes.items()})
    if settings is not None:  # they come with the work, and not with each call's arguments
        settings.apply()
    return value


class _Replier(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value in _received and not _is_importable(value):
            return _callers_class, (_received[value],)
        if isinstance(value, BaseException):
            return _reduce_error(value)
        return NotImplemented


def _is_importable(kind: type) -> bool:
    found = getattr(sys.modules.get(kind.__module__), kind.__qualname__, None)
    return kind.__module__ != "__main__" and found is kind


def _callers_class(key: int) -> type:
    return _sent[key]


def _reduce_error(error: BaseException) -> Any:
    """An error with its cause and its formatted traceback, even if its class's arguments are not its `args`."""
    try:
        is_plain = copy.copy(error).args == error.args
    except TypeError:
        is_plain = False
    make, args = tuple(error.__reduce__())[:2] if is_plain else (_bare_error, (type(error), error.args))
    trace = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    notes = [*getattr(error, "__notes__", ()), *([f"In a worker process:\n{trace}"] if trace else ())]
    return make, args, vars(error) | {"__notes__": notes, "__cause__": error.__cause__}


def _bare_error(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error


def reply(work: Callable[[], Any]) -> bytes:
    """Do the work, and pickle its result or its error."""
    outcome: tuple[Any, BaseException | None]
    try:
        outcome = work(), None
    except BaseException as error:
        outcome = None, error
    file = io.BytesIO()
    try:
        _Replier(file, pickle.HIGHEST_PROTOCOL).dump(outcome)
    except Exception as error:
        failure = outcome[1]
        problem = f"A worker's result cannot be sent back: {error}" if failure is None else repr(failure)
        return pickle.dumps((None, RuntimeError(problem)))
    return file.getvalue()


def read_reply(content: bytes) -> Any:
    """The result in a reply. An error in it is raised."""
    result, error = pickle.loads(content)
    if error is not None:
        raise error
    return result


class WorkerHost:
    """A worker's side: it holds one function, and calls it for each request."""

    _function: Callable[..., Any]

    def open(self, array: Any) -> Any:
        """The array that the caller has shared in this form."""
        raise NotImplementedError

    def enter(self, environment: Payload) -> bytes:
        """Take the caller's environment, which may have changed since this worker started."""
        return reply(lambda: Environment.apply(unpack(environment)))

    def load(self, payload: Payload) -> bytes:
        return reply(
            lambda: setattr(self, "_function", unpack(Payload(payload.content, [*map(self.open, payload.arrays)])))
        )

    def call(self, arguments: Payload) -> bytes:
        return reply(lambda: self._function(*unpack(arguments)))
