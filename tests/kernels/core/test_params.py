import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.registry import make_key
from gemmtune.kernels.core.params import config_of, params_of
from gemmtune.kernels.core.problem import Config

VALUES = st.one_of(
    st.integers(),
    st.floats(allow_nan=False, allow_infinity=False),
    st.booleans(),
    st.none(),
    st.text(),
    st.sampled_from(["16", "true", "null", "NaN", "-Infinity", "1e5", "128x16_TmaMI__TmaCoop", 'a,b="c"']),
)


@given(st.dictionaries(st.sampled_from(["BLOCK_M", "mode", "größe"]), VALUES), st.sampled_from([{}, {"kbatch": 4}]))
def test_an_instances_name_gives_its_parameters_back(params, kbatch):
    found = params_of(config_of(params | kbatch))
    assert json.dumps(found, sort_keys=True) == json.dumps(params | kbatch, sort_keys=True)


def test_names_are_readable():
    assert config_of({"mode": "tma", "kbatch": 2, "BLOCK_M": 16}) == Config("BLOCK_M=16,mode=tma,kbatch", 2)


@pytest.mark.parametrize("name", ["hopper-64x128", "a=[1]", "a", "kbatch=2", 'a="b', "a=1;b=2"])
def test_another_name_has_no_parameters(name):
    assert params_of(Config(name)) is None


@pytest.mark.parametrize(
    "fields", [{"n": "8", "k": 8}, {"k": 8}, {"n": 8, "k": 8, "a": [1]}, {"n": 8, "k": 8, "op": "x"}]
)
def test_a_stored_key_that_is_malformed_is_refused(fields):
    with pytest.raises(InputError):
        make_key("my_gemm", fields | {"tunable": True})
