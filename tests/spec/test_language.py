"""Includes, expressions, loops and templates, as `dump` shows them."""

import json

import pytest
from ruamel.yaml import YAML

from batchflow_lite.spec import Job


def dumped(name):
    return YAML(typ="safe").load(Job(name).dump())


@pytest.mark.parametrize(
    ("method", "expected"),
    [("blend", [{"a": 1, "b": 3}, 2]), ("merge", [{"b": 3}]), ("concat", [{"a": 1, "b": 1}, 2, {"b": 3}])],
)
def test_includes_merge_as_kur_says(write, method, expected):
    write(text="include: deep.yml\nsettings: {rows: [{a: 1, b: 1}, 2], n: 1}", name="parts/base.yml")
    write(text="settings: {m: 5}", name="parts/deep.yml")
    top = f"include: [{{source: parts/base.yml, method: {method}}}]\nsettings: {{rows: [{{b: 3}}], n: 2}}\nmodel:"
    assert dumped(write("model:", top))["settings"] == {"m": 5, "rows": expected, "n": 2}


def test_yaml_1_2_with_yes_and_no_where_a_flag_is_expected(write):
    optimizer = "optimizer: {<<: {name: sgd, nesterov: no}, learning_rate: 1e-4, nesterov: yes}"
    job = Job(write("epochs: 2", optimizer, "input: x", "input: no", "name: y", "name: y\n    freeze: off"))
    assert job.optimizer["optimizer"] == {"name": "sgd", "learning_rate": 0.0001, "momentum": 0, "nesterov": True}
    assert (job.graph.inputs, job.graph.layers[1].is_frozen) == (["no"], False)


def test_settings_use_each_other_in_any_order(write):
    write(text='{"words": ["a", "b"]}', name="vocabulary.json")
    settings = """settings:
  name: "run-{{ net.items[-1] }}{% if deep %}-deep{% endif %}"
  net: {width: 4, items: "{{ [net.width, net.width * 2] }}"}
  deep: "{{ load_json('vocabulary.json').words | length > 1 }}"
  rate: "{{ deep | ternary(1e-3, 1) / train.epochs }}"
model:"""
    found = dumped(write("model:", settings))["settings"]
    assert found == {"name": "run-8-deep", "net": {"width": 4, "items": [4, 8]}, "deep": True, "rate": 0.0005}


def test_loops_templates_and_tags_and_a_dump_that_reads_back(write):
    text = """
settings: {sizes: [5, 6], norm: no}
templates:
  residual:
    - dense: "{{ size }}"
    - merge: add
      inputs: ["{{ inputs[0] }}", "{{ layers[-1] }}"]
model:
  - input: x
  - for:
      range: "{{ sizes | length }}"
      with_index: i
      iterate:
        - dense: "{{ sizes[i] }}"
          name: "d{{ i }}"
          tag: newest
          oldest: first
        - batch_normalization:
          when: "{{ norm }}"
    freeze: yes
  - for_each: {items: [6], iterate: [residual: {size: "{{ item }}"}]}
    name: block
    sink: yes
  - merge: concat
    inputs: ["{{ oldest.first }}", "{{ tags.newest }}"]
  - output: y
"""
    job = Job(write(text=text))
    assert [(each.name, each.inputs, each.is_frozen) for each in job.graph.layers[1:]] == [
        ("d0", ["x"], True),
        ("d1", ["d0"], True),
        ("__dense_0", ["d1"], False),
        ("__merge_0", ["d1", "__dense_0"], False),
        ("block", ["__merge_0"], False),
        ("__merge_1", ["d0", "d1"], False),
        ("y", ["__merge_1"], False),
    ]
    assert job.graph.outputs == ["block", "y"]
    again = Job(write(text=job.dump(), name="again.yml"))
    assert Job(write(text=again.dump(), name="third.yml")).dump() == again.dump()
    assert again.graph.outputs == job.graph.outputs


def test_json(write):
    content = dumped(write())
    assert dumped(write(text=json.dumps(content, indent="\t"), name="job.json")) == content


def test_no_is_false_to_an_expression_and_text_stays_text(write):
    settings = """settings:
  {big: no, quoted: "no", v: "1.10", a: 64,
   found: ["{{ 512 if big else 8 }}", "{{ quoted }}", "{{ v }}", "{{a}}_{{a}}"]}
model:"""
    assert dumped(write("model:", settings))["settings"]["found"] == [8, "no", "1.10", "64_64"]
