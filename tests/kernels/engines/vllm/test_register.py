"""The entry point, beside stand-ins for releases of vLLM that the engine tests do not install."""

import logging
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from gemmtune.kernels.engines.vllm import register
from tests.test_imports import modules_after


@pytest.fixture
def install(monkeypatch, caplog):
    caplog.set_level(logging.INFO)

    def install(version):
        loader = SimpleNamespace(process_weights_after_loading=mock.Mock(spec=print))
        vllm = SimpleNamespace(__version_tuple__=version, __version__=".".join(map(str, version)))
        monkeypatch.setitem(sys.modules, "vllm", vllm)
        monkeypatch.setitem(sys.modules, "vllm.model_executor.model_loader", SimpleNamespace(base_loader=loader))
        return loader, loader.process_weights_after_loading

    return install


@pytest.mark.parametrize("version", [(0, 25, 1), (0, 37, 0), (1, 0, 0)])
def test_an_unknown_release_is_left_alone_unless_forced(install, version, caplog, monkeypatch):
    loader, own = install(version)
    register()
    assert loader.process_weights_after_loading is own
    assert "gemmtune is off: it knows vLLM 0.26 to 0.36" in caplog.text
    monkeypatch.setenv("GEMMTUNE_FORCE", "1")
    register()
    assert loader.process_weights_after_loading is not own


@pytest.mark.parametrize(("value", "is_off"), [("1", True), ("true", True), ("0", False), ("", False)])
def test_disabling_leaves_vllm_untouched(install, monkeypatch, value, is_off):
    loader, own = install((0, 26, 0))
    monkeypatch.setenv("GEMMTUNE_DISABLE", value)
    register()
    assert (loader.process_weights_after_loading is own) == is_off


def test_a_release_with_other_internals_loads_its_model_as_usual(install, caplog):
    loader, own = install((0, 30, 0))
    register()
    register()
    arguments = "model", SimpleNamespace(quantization="auto_gptq"), "device"
    loader.process_weights_after_loading(*arguments)
    own.assert_called_once_with(*arguments)
    assert caplog.text.count("gemmtune is off: this vLLM's internals are not as it expects") == 1


def test_importing_the_entry_point_imports_neither_vllm_nor_torch(tmp_path):
    assert not modules_after("import gemmtune.kernels.engines.vllm", tmp_path) & {"vllm", "torch"}
