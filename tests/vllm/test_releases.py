"""The plug-in matches the interfaces of the installed vLLM, and says so clearly where it does not."""

import sys
from importlib.metadata import version

import checkpoints
import fusemm.vllm
import pytest
import ranks
from fusemm.vllm import _releases
from fusemm.vllm._switch import FusemmConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearMethodBase

MISFIT = f"does not fit vLLM {version('vllm')}: "


def test_this_release_is_one_of_those_tested_and_fits():
    assert version("vllm") in _releases.TESTED
    assert _releases.check_fit(FusemmConfig) is None


@pytest.mark.parametrize("base", [LinearMethodBase, FusedMoEMethodBase])
def test_a_method_with_other_arguments(tmp_path, monkeypatch, base):
    monkeypatch.setattr(base, "apply", lambda self, layer, x, residual: None)
    with pytest.raises(ValueError, match=rf"{MISFIT}{base.__name__}.apply takes \(layer, x, residual\)"):
        ranks.configure(checkpoints.write(tmp_path, "dense", "gptq"))


def test_a_name_that_is_gone(tmp_path, monkeypatch):
    _releases.check_fit(FusemmConfig)
    monkeypatch.delattr("vllm.model_executor.layers.fused_moe.RoutedExperts")
    monkeypatch.delitem(sys.modules, "fusemm.vllm._claims")
    with pytest.raises(ValueError, match=f"{MISFIT}cannot import name 'RoutedExperts'"):
        ranks.configure(checkpoints.write(tmp_path, "dense", "bf16"))


def test_a_release_that_does_not_fit_at_all_still_starts_without_the_switch(monkeypatch):
    warnings = []
    monkeypatch.delattr("vllm.model_executor.layers.quantization.register_quantization_config")
    monkeypatch.setattr("logging.Logger.warning", lambda _, form, text: warnings.append(text))
    fusemm.vllm.register()
    assert len(warnings) == 1
    assert MISFIT in warnings[0]
