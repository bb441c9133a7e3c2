from tests.support import run_python


def test_a_pipeline_without_a_model_loads_no_heavy_library():
    code = """
import sys
import batchflow_lite as bf, batchflow_lite.models.metrics
bf.Dataset.from_arrays(x=[1, 2, 3]).p.collect(bf.B.x)
print(sorted({"tensorflow", "keras", "tqdm", "dill", "pandas", "matplotlib"} & set(sys.modules)))
"""
    assert run_python(code).strip() == "[]"
