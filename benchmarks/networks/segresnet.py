"""MONAI's `SegResNet` in JAX, with its default blocks, group norm and trilinear upsampling."""

from flax import nnx

from benchmarks.networks.kits import Named

BLOCKS_DOWN, GROUPS, CLASSES = (1, 2, 2, 4), 8, 3


def _conv(kit, *args, bias=False):
    return Named(conv=kit.conv(*args, bias=bias))


class Block(nnx.Module):
    def __init__(self, kit, width):
        self.norm1, self.conv1 = kit.group_norm(width, GROUPS), _conv(kit, width, width, 3)
        self.norm2, self.conv2 = kit.group_norm(width, GROUPS), _conv(kit, width, width, 3)

    def __call__(self, x):
        y = self.conv1(nnx.relu(self.norm1(x)))
        return self.conv2(nnx.relu(self.norm2(y))) + x


class SegResNet(nnx.Module):
    def __init__(self, kit, channels, width):
        widths = [width << stage for stage in range(len(BLOCKS_DOWN))]
        self.convInit = _conv(kit, channels, width, 3)
        self.down_layers = nnx.List(
            nnx.Sequential(
                _conv(kit, each // 2, each, 3, 2) if each > width else nnx.identity,
                *(Block(kit, each) for _ in range(blocks)),
            )
            for each, blocks in zip(widths, BLOCKS_DOWN, strict=True)
        )
        self.up_samples = nnx.List(
            nnx.Sequential(_conv(kit, 2 * each, each, 1), kit.upsample) for each in widths[-2::-1]
        )
        self.up_layers = nnx.List(nnx.Sequential(Block(kit, each)) for each in widths[-2::-1])
        head = _conv(kit, width, CLASSES, 1, bias=True)
        self.conv_final = nnx.Sequential(kit.group_norm(width, GROUPS), nnx.relu, head)

    def __call__(self, x):
        x = self.convInit(x)
        levels = [x := down(x) for down in self.down_layers]
        for up, block, skip in zip(self.up_samples, self.up_layers, levels[-2::-1], strict=True):
            x = block(up(x) + skip)
        return self.conv_final(x)
