"""PyTorch's convolution and pooling in layerkit's layouts, in float64."""

import dataclasses

import numpy as np
from hypothesis import strategies as st

from tests.support import F, normal, torch

# Its threads would spin against those of the other test processes.


def channels_first(tensor):
    return tensor.movedim(-1, 1)


def channels_last(tensor):
    return tensor.movedim(1, -1)


def torch_output_and_gradients(function, inputs, cotangent):
    tensors = [torch.tensor(np.asarray(array, np.float64), requires_grad=True) for array in inputs]
    output = function(*tensors)
    gradients = torch.autograd.grad(
        output, tensors, torch.tensor(np.asarray(cotangent, np.float64))
    )
    return output.detach().numpy(), [gradient.numpy() for gradient in gradients]


@dataclasses.dataclass(frozen=True)
class Conv:
    """One convolution. `inputs` and `outputs` count the channels of a group."""

    batch: int
    size: tuple
    inputs: int
    outputs: int
    window: tuple = (3, 3, 3)
    strides: tuple = (1, 1, 1)
    pads: tuple = ((1, 1),) * 3
    dilation: tuple = (1, 1, 1)
    groups: int = 1

    @property
    def options(self):
        return {
            "strides": self.strides,
            "padding": self.pads,
            "kernel_dilation": self.dilation,
            "feature_group_count": self.groups,
        }

    def torch(self, x, kernel, bias):
        padded = F.pad(channels_first(x), [pad for pair in self.pads[::-1] for pad in pair])
        weight = kernel.permute(4, 3, 0, 1, 2)
        return channels_last(
            F.conv3d(padded, weight, bias, self.strides, 0, self.dilation, self.groups)
        )

    def arrays(self):
        """Returns `(x, kernel, bias)` and a cotangent."""
        outputs = self.groups * self.outputs
        size = [
            (n + sum(pad) - (k - 1) * d - 1) // s + 1
            for n, pad, k, d, s in zip(
                self.size, self.pads, self.window, self.dilation, self.strides, strict=True
            )
        ]
        *inputs, cotangent = normal(
            (self.batch, *self.size, self.groups * self.inputs),
            (*self.window, self.inputs, outputs),
            (outputs,),
            (self.batch, *size, outputs),
        )
        return inputs, cotangent


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


@st.composite
def convolutions(draw, channels=(1, 2, 3, 8, 17, 24, 35), most_extra=9, strides=4):
    window, dilation = (
        draw(st.just((3, 3, 3)) | triples(1, 5)),
        draw(st.just((1, 1, 1)) | triples(1, 3)),
    )
    pads = draw(st.tuples(*[st.tuples(st.integers(0, 3), st.integers(0, 3))] * 3))
    size = tuple(
        max((k - 1) * d + 1 - sum(pad), 1) + draw(st.integers(0, most_extra))
        for k, d, pad in zip(window, dilation, pads, strict=True)
    )
    channels = st.sampled_from(channels)
    groups = draw(st.sampled_from([1, 1, 2, 3]))
    strides = draw(st.just((1, 1, 1)) | triples(1, strides))
    batch = draw(st.integers(1, 3))
    return Conv(
        batch, size, draw(channels), draw(channels), window, strides, pads, dilation, groups
    )
