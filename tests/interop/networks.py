"""Published networks at small widths, each with an example input."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.support import normal

VOLUME = (2, 1, 16, 16, 16)


def nnunet(name, **options):
    architectures = pytest.importorskip("dynamic_network_architectures.architectures.unet")
    return getattr(architectures, name)(
        *(1, 3, (4, 8, 16), nn.Conv3d, 3, (1, 2, 2), 2, 3, 2),
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
        **options,
    )


def monai(name, *args, **options):
    return getattr(pytest.importorskip("monai.networks.nets"), name)(*args, **options)


def transformers():
    """It needs an older tokenizers than the examples, so `make test-slow` keeps the two apart."""
    return pytest.importorskip("transformers")


def without_dropout(net):
    for module in net.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
    return net


class LimitedConv2d(nn.Conv2d):
    """EEGNet keeps each spatial filter's norm at most one."""

    def forward(self, x):
        self.weight.data = self.weight.data.renorm(2, 0, 1.0)
        return super().forward(x)


def eegnet(electrodes=8, samples=64):
    """Lawhern et al. (2018)."""
    return nn.Sequential(
        nn.Unflatten(1, (1, electrodes)),
        nn.Conv2d(1, 4, (1, 16), padding="same", bias=False),
        nn.BatchNorm2d(4),
        LimitedConv2d(4, 8, (electrodes, 1), groups=4, bias=False),
        *(nn.BatchNorm2d(8), nn.ELU(), nn.AvgPool2d((1, 4)), nn.Dropout()),
        nn.Conv2d(8, 8, (1, 8), padding="same", groups=8, bias=False),
        nn.Conv2d(8, 8, 1, bias=False),
        *(nn.BatchNorm2d(8), nn.ELU(), nn.AvgPool2d((1, 8)), nn.Dropout()),
        nn.Flatten(),
        nn.Linear(8 * samples // 32, 4),
    )


class ConvRecurrent(nn.Module):
    def __init__(self, kind, bidirectional):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv1d(8, 8, 5, padding=2), nn.BatchNorm1d(8), nn.ReLU(), nn.MaxPool1d(2)),
            *(nn.Conv1d(8, 8, 3), nn.ReLU()),
        )
        self.rnn = kind(8, 16, 2, batch_first=True, bidirectional=bidirectional)
        self.head = nn.Linear(16 * (1 + bidirectional), 4)

    def forward(self, x):
        return self.head(self.rnn(self.features(x).transpose(1, 2))[0].mean(1))


def resnet18():
    return transformers().ResNetForImageClassification.from_pretrained("microsoft/resnet-18")


def distilbert():
    return transformers().DistilBertForSequenceClassification.from_pretrained(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )


def sentences():
    tokens = np.array([[101, 1037, 6919, 2143, 999, 102], [101, 10634, 1012, 102, 0, 0]])
    return tokens, (tokens > 0).astype(int)


# Each network, and its inputs' shape or a function that makes them. In a smaller volume the deepest
# norms see so few values that they magnify rounding.
NETWORKS = {
    "PlainConvUNet": (lambda: nnunet("PlainConvUNet", deep_supervision=True), VOLUME),
    "ResidualEncoderUNet": (lambda: nnunet("ResidualEncoderUNet"), VOLUME),
    "UNet": (lambda: monai("UNet", 3, 1, 3, (4, 8, 16), (2, 2), num_res_units=2), VOLUME),
    "SegResNet": (lambda: monai("SegResNet", 3, 8, 1, 3), VOLUME),
    "DynUNet": (
        lambda: monai(
            *("DynUNet", 3, 1, 3, [3] * 4, [1, 2, 2, 2], [2] * 3, [4, 8, 8, 16]),
            deep_supervision=True,
            res_block=True,
        ),
        VOLUME,
    ),
    "DenseNet121": (lambda: monai("DenseNet121", 3, 1, 3, 8, 4), (2, 1, 32, 32, 64)),
    "VNet": (lambda: monai("VNet", 3, 1, 3), (2, 1, 32, 32, 32)),
    "SwinUNETR": (lambda: monai("SwinUNETR", 1, 3, feature_size=12), (1, 1, 32, 64, 64)),
    "EEGNet": (eegnet, (3, 8, 64)),
    "ConvLSTM": (lambda: ConvRecurrent(nn.LSTM, bidirectional=True), (3, 8, 32)),
    "ConvGRU": (lambda: ConvRecurrent(nn.GRU, bidirectional=False), (3, 8, 32)),
    "ResNet18": (resnet18, (2, 3, 64, 64)),
    "DistilBERT": (distilbert, sentences),
}


def hugging_face(name, family, **sizes):
    return getattr(transformers(), name)(getattr(transformers(), f"{family}Config")(**sizes))


_TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
# Other families, whose outputs alone are compared.
OTHERS = {
    "AttentionUnet": (lambda: monai("AttentionUnet", 3, 1, 2, (4, 8, 16), (2, 2)), VOLUME),
    "UNETR": (lambda: monai("UNETR", 1, 2, 32, 4, 24, 32, 2), (1, 1, 32, 32, 32)),
    "EfficientNet": (lambda: monai("EfficientNetBN", "efficientnet-b0", False), (2, 3, 64, 64)),
    "HighResNet": (lambda: monai("HighResNet"), (1, 1, 12, 12, 12)),
    "VoxelMorph": (lambda: monai("VoxelMorph"), lambda: normal(*[(1, 1, 32, 32, 32)] * 2)),
    "MedNeXt": (lambda: monai("MedNeXt", 3, 4), (1, 1, 32, 32, 32)),
    "VarAutoEncoder": (
        lambda: monai("VarAutoEncoder", 3, VOLUME[1:], 1, 4, (4, 8), (2, 2)),
        VOLUME,
    ),
    "Wav2Vec2": (
        lambda: hugging_face("Wav2Vec2ForCTC", "Wav2Vec2", **_TRANSFORMER, conv_dim=[8] * 7),
        (2, 2000),
    ),
    "GPT2": (
        lambda: hugging_face("GPT2LMHeadModel", "GPT2", **_TRANSFORMER),
        lambda: sentences()[:1],
    ),
    "DINOv2": (lambda: hugging_face("Dinov2Model", "Dinov2", **_TRANSFORMER), (2, 3, 56, 70)),
}


def network(name):
    build, inputs = (NETWORKS | OTHERS)[name]
    torch.manual_seed(0)
    return without_dropout(build()), inputs() if callable(inputs) else (normal(inputs),)
