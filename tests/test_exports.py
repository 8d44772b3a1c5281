"""Every public name. Programs come to depend on each, so add one only if the manual needs it."""

import importlib

import pytest

from tests.support import ROOT

MODULES = """AvgPool3D BatchNorm Conv3D ConvTranspose3D GRU GroupNorm InstanceNorm LRP LSTM
    MaxPool3D NTM RNN"""
PUBLIC = {
    "layerkit": f"{MODULES} accelerate freeze",
    "layerkit.acceleration": "accelerate freeze report",
    "layerkit.linen": MODULES,
    "layerkit.conv3d": """adaptive_avg_pool3d avg_pool3d conv3d conv3d_kernel_grad
        conv_transpose3d max_pool3d max_unpool3d resize3d sliding_window""",
    "layerkit.norm": "batch_norm_inference batch_norm_train group_norm",
    "layerkit.recurrent": """DenseParams GRUParams HeadParams LSTMParams LSTMState NTMParams
        NTMState RNNParams generate gru lstm ntm rnn temperature_sampler unroll""",
    "layerkit.relevance": """AlphaBeta Composite Epsilon Explanation Flat Gamma LayerRelevance
        Ranking WSquare ZBox ZPlus as_activation as_constant as_gate epsilon_alpha2_beta1
        epsilon_alpha2_beta1_flat epsilon_gamma_box epsilon_plus epsilon_plus_flat explain
        perturbation_area perturbation_curve pointing_game rank_rules relevance_mass with_rule""",
    "layerkit.relevance.plots": "plot_heatmap plot_series plot_slices tokens_html",
    "layerkit.interop": "Frozen from_torch load load_torch save torch_state_dict",
}


@pytest.mark.parametrize("package", PUBLIC)
def test_exported_names(package):
    module = importlib.import_module(package)
    assert sorted(module.__all__) == PUBLIC[package].split()
    assert all(getattr(module, name).__doc__ for name in module.__all__)


def test_the_manual_lists_each_package():
    pages = (ROOT / "docs" / "api").glob("*.md")
    lines = [line for page in pages for line in page.read_text("utf-8").splitlines()]
    assert {line.removeprefix("::: ") for line in lines if line.startswith(":::")} == set(PUBLIC)
