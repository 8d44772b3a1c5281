"""Recurrent layers as pure functions, and the loop that runs any cell over a sequence."""

from layerkit.recurrent.cells import DenseParams, GRUParams, LSTMParams, LSTMState, RNNParams
from layerkit.recurrent.generation import generate, temperature_sampler
from layerkit.recurrent.layers import gru, lstm, rnn
from layerkit.recurrent.loop import unroll
from layerkit.recurrent.turing.heads import HeadParams
from layerkit.recurrent.turing.machine import ntm
from layerkit.recurrent.turing.step import NTMParams, NTMState

__all__ = [
    "DenseParams",
    "GRUParams",
    "HeadParams",
    "LSTMParams",
    "LSTMState",
    "NTMParams",
    "NTMState",
    "RNNParams",
    "generate",
    "gru",
    "lstm",
    "ntm",
    "rnn",
    "temperature_sampler",
    "unroll",
]
