"""Actions that work on each item: `inbatch_parallel` and `apply_parallel`, on one mechanism."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchflow_lite.data.actions import action, wrapping
from batchflow_lite.data.batch import AnyBatch, Batch, filled, index_of, item_random, random_of, set_component
from batchflow_lite.data.per_item import PerItem, for_row
from batchflow_lite.errors import check_names
from batchflow_lite.parallel.ordering import gated, refuse_shared_state
from batchflow_lite.rng import fresh_seed, stream
from batchflow_lite.rows import stack_items

_TARGETS = {
    **dict.fromkeys(("for", "f"), "for"),
    **dict.fromkeys(("threads", "t"), "threads"),
    **dict.fromkeys(("processes", "mpc", "m"), "processes"),
    **dict.fromkeys(("async", "a"), "async"),
}
#: BatchFlow's name for the `post` that stores the results in `dst`.
_ASSEMBLE = "_assemble"
_APPLY_OPTIONS = {
    "src": None, "dst": None, "p": None, "target": "threads", "n_workers": None,
    "init": None, "post": None, "requires_rng": False,
}  # fmt: skip


class _ItemCall(NamedTuple):
    row: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


Init = str | Iterable[object] | Callable[..., Iterable[object]]
Post = str | Callable[..., object] | None


def inbatch_parallel(init: Init, post: Post = None, target: str = "threads", **fixed: object) -> Callable[[Any], Any]:
    """Make a method run once for each item that `init` gives. Put `@action` above it.

    A call may also pass `target=` and `n_workers=`. An argument in `P(...)` gives each item its own value.

    Args:
        init: An iterable, a function that returns one, or the name of either on the batch, such as `'indices'`. Each of
            its items is the first argument: a list or tuple is several, and a dict is keywords.
        post: A function, or the name of a method, that receives the list of results and returns the batch. An item that
            failed has its error in the list. It is raised unless `post` asks `any_action_failed`.
        target: `'threads'`, `'for'`, `'processes'` (or `'mpc'`), or `'async'` for a coroutine.
        **fixed: More keywords for `init` and `post`, which also receive the call's own arguments.

    Returns:
        A decorator.
    """
    check_names("target", [target], _TARGETS)
    if callable(init) and post is None and next(iter(inspect.signature(init).parameters), None) == "self":
        raise TypeError("Give inbatch_parallel an `init`, as in @inbatch_parallel(init='indices').")

    def decorate(method: Callable[..., Any]) -> Any:
        is_method = next(iter(inspect.signature(method).parameters), None) == "self"
        return wrapping(method, functools.partial(_call_for_items, method, is_method, init, post, target, fixed))

    return decorate


def _call_for_items(
    method: Any, is_method: bool, init: Any, post: Any, target: str, fixed: Any, /, *args: Any, **kwargs: Any
) -> Any:
    owner: Any = args[0] if is_method else None
    args = args[is_method:]
    target, workers = kwargs.pop("target", target), kwargs.pop("n_workers", fixed.get("n_workers"))
    items = _resolve(owner, init)
    items = items(*args, **fixed | kwargs) if callable(items) else items
    calls = [call_for(row, *_as_arguments(item), args, kwargs) for row, item in enumerate(items)]
    function = functools.partial(method, owner) if is_method else method
    is_default = post is None or (post == _ASSEMBLE and not hasattr(type(owner), post))
    results = _run(function, calls, owner, _seed_from(owner), target, workers, stops=is_default)
    if not is_default:
        return _finish(results, lambda: _resolve(owner, post)(results, *args, **fixed | kwargs))
    if post is not None:
        _store(owner, (fixed | kwargs).get("dst", owner.components), results, method)
    return owner if is_method else results


def apply_parallel(method: Callable[..., object] | None = None, /, **defaults: object) -> Any:
    """Make an action of a method that takes one item of a component, and returns its new value.

    Args:
        method: The method.
        **defaults: Options, which the class's `apply_defaults` and each call also take. `src` is a component; with a
            list, each is processed with the same random draws; with a tuple, the method receives a tuple of the item's
            values. `dst` is where the results go, by default `src`. `p` is the probability that an item is changed.
            `requires_rng` passes the item's generator, which is also `self.random`, as `rng=`. `target`, `n_workers`,
            `init` and `post` are as for `inbatch_parallel`.

    Returns:
        The action or, if only keywords are given, a decorator.

    Examples:
        >>> class Words(Batch):
        ...     @apply_parallel(src="words", dst="lengths")
        ...     def measure(self, word):
        ...         return len(word)
        >>> Dataset.from_arrays(words=["a", "abc"], batch_class=Words).p.measure().collect(B.lengths)
        array([1, 3])
    """

    def decorate(for_one_item: Callable[..., Any]) -> Any:
        run = wrapping(for_one_item, functools.partial(_apply_method, for_one_item, defaults))
        run.for_one_item = for_one_item
        return action(run)

    return decorate if method is None else decorate(method)


def _apply_method(method: Any, defaults: dict[str, Any], batch: Batch, /, *args: Any, **kwargs: Any) -> Batch:
    return apply_to_items(batch, functools.partial(method, batch), args, defaults | kwargs)


def any_action_failed(results: Iterable[Any]) -> bool:
    """Check for failed items. A `post` that calls this is trusted to handle the errors.

    Args:
        results: What a `post` function receives.

    Returns:
        Whether any of them is an error.
    """
    return bool(errors_among(results))


def errors_among(results: Iterable[Any]) -> list[Exception]:
    errors = [each for each in results if isinstance(each, Exception)]
    for error in errors:
        vars(error)["_was_seen"] = True
    return errors


def apply_to_items(batch: AnyBatch, function: Callable[..., Any], args: Sequence[Any], given: Any) -> AnyBatch:
    """See `apply_parallel`."""
    kwargs = {**batch.apply_defaults, **given}
    options = {name: kwargs.pop(name, default) for name, default in _APPLY_OPTIONS.items()}
    src, dst = options["src"], options["dst"]
    if src is None and options["init"] is None:
        raise TypeError("Name the component to work on, as in src='images'.")
    if dst is None or (given.get("src") is not None and "dst" not in given):  # a default `dst` suits its own `src`
        dst = src
    is_several = isinstance(src, list) and all(isinstance(name, str) for name in src)
    if is_several and (isinstance(dst, str) or len(dst) != len(src)):
        raise ValueError(f"Expected a `dst` for each of {src}, found {dst!r}. To pass them together, use a tuple.")
    chosen, seed = choose(batch, options["p"]), _seed_from(batch)
    if options["requires_rng"]:
        function = functools.partial(_with_generator, function)
    for source, destination in zip(src, dst, strict=True) if is_several else [(src, dst)]:
        places = {"src": source, "dst": destination}
        items = _items_of(batch, source, options["init"], places | kwargs)
        named = kwargs | {name: value for name, value in places.items() if name in _parameters_of(function)}
        rows = range(len(items)) if chosen is None else np.flatnonzero(chosen).tolist()
        calls = [call_for(row, (items[row],), {}, args, named) for row in rows]
        post = None if options["post"] == _ASSEMBLE else options["post"]
        done = _run(function, calls, batch, seed, options["target"], options["n_workers"], stops=post is None)
        results = list(items)
        for row, result in zip(rows, done, strict=True):
            results[row] = result
        if post is None:
            _store(batch, destination, results, function)
        else:
            _finish(results, functools.partial(_resolve(batch, post), results, *args, **places | kwargs))
    return batch


def choose(batch: Batch, p: Any) -> np.ndarray | None:
    """Which items an action with this probability changes, or `None` for all."""
    if p is None:
        return None
    chances = np.asarray(p, float)
    if not all(0 <= each <= 1 for each in chances.ravel().tolist()):
        raise ValueError(f"Expected a probability from 0 to 1 as `p`, found {p!r}.")
    chosen: np.ndarray = random_of(batch).random(len(batch)) < chances
    return chosen


def map_rows(batch: Batch, function: Callable[[int], Any], target: str = "threads") -> list[Any]:
    """`function` of each row's number. An error names the item."""
    return _run(function, [_ItemCall(row, (row,), {}) for row in range(len(batch))], batch, 0, target, None, stops=True)


def _items_of(batch: Batch, source: Any, init: Any, keywords: Mapping[str, Any]) -> Sequence[Any]:
    if init is not None and not (isinstance(init, str) and init == "data"):
        items = _resolve(batch, init)
        return list(items(**keywords) if callable(items) else items)
    if isinstance(source, tuple) and all(isinstance(name, str) for name in source):
        return list(zip(*(_items_of(batch, name, None, {}) for name in source), strict=True))
    items = getattr(batch, source) if isinstance(source, str) else source
    if items is None:
        raise ValueError(f"The component {source!r} is empty. Load it first.")
    return list(items.to_numpy() if hasattr(items, "iloc") else items)


def _store(batch: Batch, destination: Any, results: list[Any], function: Any) -> None:
    if results and all(each is None for each in results):
        name = getattr(getattr(function, "func", function), "__name__", function)
        raise TypeError(f"{name} returned None for every item. It must return the item's new value.")
    if isinstance(destination, str):
        set_component(batch, destination, stack_items(results))
        return
    if not isinstance(destination, list | tuple) or not all(isinstance(name, str) for name in destination):
        raise TypeError("Name the component for the results, with `dst=`.")
    if len(destination) == 1:
        results = [each if isinstance(each, tuple) and len(each) == 1 else (each,) for each in results]
    if not all(isinstance(each, list | tuple) and len(each) == len(destination) for each in results):
        raise ValueError(f"Expected {len(destination)} results for each item, to store in {destination}.")
    for number, name in enumerate(destination):
        set_component(batch, name, stack_items([each[number] for each in results]))


def _parameters_of(function: Callable[..., Any]) -> Iterable[str]:
    while isinstance(function, functools.partial):
        function = function.args[0] if function.func is _with_generator else function.func
    code = getattr(function, "__code__", None)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()


def _with_generator(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs, rng=item_random.get()())  # type: ignore[misc]


def _resolve(owner: Any, given: Any) -> Any:
    return getattr(owner, given) if isinstance(given, str) else given


def _as_arguments(item: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], list | tuple) and isinstance(item[1], dict):
        return tuple(item[0]), item[1]
    if isinstance(item, dict):
        return (), item
    return tuple(item) if isinstance(item, list | tuple) else (item,), {}


def call_for(row: int, first: tuple[Any, ...], named: dict[str, Any], args: Sequence[Any], kwargs: Any) -> _ItemCall:
    if any(isinstance(each, PerItem) and row >= len(each) for each in (*args, *kwargs.values())):
        raise ValueError("P(...) has a value for each item of the batch, but `init` gave more than that.")
    own = {name: for_row(value, row) for name, value in kwargs.items()}
    return _ItemCall(row, (*first, *(for_row(each, row) for each in args)), named | own)


def _seed_from(owner: Any) -> int:
    return int(random_of(owner).integers(2**63)) if isinstance(owner, Batch) else fresh_seed()


def _run(
    function: Callable[..., Any], calls: list[_ItemCall], owner: Any, seed: int, target: str, workers: Any, stops: bool
) -> list[Any]:
    """Each call's result or error. With `stops`, the first error is raised."""
    check_names("target", [target], _TARGETS)
    target = "async" if inspect.iscoroutinefunction(function) else _TARGETS[target]
    attempt = functools.partial(_attempt, function, seed)
    if target == "async":
        results = _gather(function, seed, calls)
    elif target == "for":
        results = []
        for call in calls:
            results.append(attempt(call))
            if stops and isinstance(results[-1], Exception):
                break
    else:
        from batchflow_lite.parallel.pools import map_items

        if isinstance(owner, Batch) and target == "threads":
            filled(owner)  # now, or each thread would take a copy of its own
        remote = functools.partial(_attempt_remotely, function, seed, owner)
        results = map_items(attempt if target == "threads" else remote, calls, target, workers)
    for call, result in zip(calls, results, strict=False):
        if isinstance(result, Exception):
            result.add_note(_describe_item(owner, call.row, len(calls)))
            if stops:
                raise result
    return results


def _attempt(function: Callable[..., Any], seed: int, call: _ItemCall) -> Any:
    token = item_random.set(_ItemRandom(seed, call.row))
    try:
        return function(*call.args, **call.kwargs)
    except Exception as error:
        return error
    finally:
        item_random.reset(token)


def _attempt_remotely(function: Callable[..., Any], seed: int, owner: Any, call: _ItemCall) -> Any:
    """In a process, where changes to the batch would be lost, and so are refused."""
    before = dict(getattr(owner, "__dict__", {}))
    for array in (each for each in before.values() if isinstance(each, np.ndarray)):
        array.flags.writeable = False
    with gated(refuse_shared_state):
        result = _attempt(function, seed, call)
    after = getattr(owner, "__dict__", {})
    changed = any(before.get(name) is not value for name, value in after.items() if not name.startswith("_"))
    if changed or (isinstance(result, ValueError) and "read-only" in str(result)):
        error = RuntimeError("A process cannot change the batch in place. Return each item's result, for `post`.")
        error.__cause__ = result if isinstance(result, Exception) else None
        return error
    return result


def _gather(function: Callable[..., Any], seed: int, calls: list[_ItemCall]) -> list[Any]:
    import asyncio

    from batchflow_lite.parallel.pools import map_items

    async def attempt(call: _ItemCall) -> Any:
        item_random.set(_ItemRandom(seed, call.row))  # each task has a context of its own
        result = function(*call.args, **call.kwargs)
        return await result if inspect.isawaitable(result) else result

    async def attempt_all() -> list[Any]:
        return list(await asyncio.gather(*map(attempt, calls), return_exceptions=True))

    # On another thread, since in a notebook this one is running a loop already.
    results: list[Any] = map_items(lambda _: asyncio.run(attempt_all()), [None], "threads", 1)[0]
    return results


class _ItemRandom:
    """An item's generator, made only if it is asked for."""

    def __init__(self, seed: int, row: int) -> None:
        self._key = seed, row
        self._random: np.random.Generator | None = None

    def __call__(self) -> np.random.Generator:
        if self._random is None:
            self._random = stream(*self._key)
        return self._random


def _describe_item(owner: Any, row: int, count: int) -> str:
    if isinstance(owner, Batch) and count <= len(owner):
        return f"On the item with id {index_of(owner).indices.item(row)!r}"
    return f"On item {row} of those that `init` gave"


def _finish(results: list[Any], post: Callable[[], Any]) -> Any:
    """Call `post`, and raise any error that it did not look for."""
    failures = [each for each in results if isinstance(each, Exception)]
    try:
        return post()
    except Exception as error:
        if failures and error not in failures and error.__cause__ is None:
            error.__cause__ = failures[0]
        raise
    finally:
        if unseen := [each for each in failures if not hasattr(each, "_was_seen")]:
            raise unseen[0]
