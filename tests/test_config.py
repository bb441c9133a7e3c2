import copy
import pickle

import pytest

from batchflow_lite import Config


def test_slashes_address_nested_keys():
    config = Config({"a/b": 1, "a": {"c/d": 2}}, e=3)
    assert config.to_dict() == {"a": {"b": 1, "c": {"d": 2}}, "e": 3}
    assert (config["a/c/d"], config["a"]["c"]["d"], config.a.c.d) == (2, 2, 2)
    assert config.flatten() == {"a/b": 1, "a/c/d": 2, "e": 3}
    assert "a/c" in config
    assert "a/b/x" not in config


def test_adding_merges_branches_and_changes_neither_side():
    left, right = Config({"a/b": 1, "a/c": 2}), {"a": {"c": 3}}
    assert left + right == {"a": {"b": 1, "c": 3}}
    assert right + left == {"a": {"b": 1, "c": 2}}
    assert left == {"a": {"b": 1, "c": 2}}


def test_never_changes_what_it_was_made_from():
    source = {"a": {"b": 1}}
    Config(source)["a/b"] = 2
    assert source == {"a": {"b": 1}}


def test_get_and_pop_take_lists():
    config = Config({"a/b": 1, "c": 2})
    assert config.get(["a/b", "x"], default=0) == (1, 0)
    assert config.pop(["a/b", "c"]) == (1, 2)
    assert config.pop("c", default=None) is None
    assert config == {"a": {}}


def test_a_misspelt_key_suggests_the_nearest():
    with pytest.raises(KeyError, match="Did you mean 'body/units'"):
        Config({"body/units": 1})["body/unit"]


def test_copies_and_pickles():
    config = Config({"a/b": [1]})
    assert copy.deepcopy(config) == pickle.loads(pickle.dumps(config)) == config
