"""Networks for signals of `(batch, channels, time)`, in PyTorch."""

from torch import nn


def eegnet(electrodes, filters):
    """Lawhern et al. (2018), with a mean over time so that it takes any length."""
    wide = 2 * filters
    return nn.Sequential(
        nn.Unflatten(1, (1, electrodes)),
        nn.Conv2d(1, filters, (1, 64), padding=(0, 32), bias=False),
        nn.BatchNorm2d(filters),
        nn.Conv2d(filters, wide, (electrodes, 1), groups=filters, bias=False),
        *(nn.BatchNorm2d(wide), nn.ELU(), nn.AvgPool2d((1, 4))),
        nn.Conv2d(wide, wide, (1, 16), padding=(0, 8), groups=wide, bias=False),
        nn.Conv2d(wide, wide, 1, bias=False),
        *(nn.BatchNorm2d(wide), nn.ELU(), nn.AvgPool2d((1, 8))),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(wide, 4)),
    )


class CausalBlock(nn.Module):
    """Of the temporal convolutional network of Bai et al. (2018)."""

    def __init__(self, inputs, width, dilation):
        super().__init__()
        self.convolutions = nn.ModuleList(
            nn.Conv1d(each, width, 3, padding=2 * dilation, dilation=dilation)
            for each in (inputs, width)
        )
        self.skip = nn.Identity() if inputs == width else nn.Conv1d(inputs, width, 1)

    def forward(self, x):
        y = x
        for convolution in self.convolutions:
            y = convolution(y)[..., : x.shape[-1]].relu()
        return (y + self.skip(x)).relu()


def tcn(channels, width):
    blocks = (CausalBlock(width if level else channels, width, 2**level) for level in range(6))
    return nn.Sequential(*blocks, nn.Conv1d(width, 4, 1))


class ConvRecurrent(nn.Module):
    """A convolution and a pool, and then two bidirectional recurrent layers."""

    def __init__(self, kind, channels, width):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv1d(channels, width, 7, padding=3),
            *(nn.BatchNorm1d(width), nn.ReLU(), nn.MaxPool1d(4)),
        )
        self.rnn = kind(width, width, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * width, 4)

    def forward(self, x):
        return self.head(self.rnn(self.features(x).transpose(1, 2))[0])
