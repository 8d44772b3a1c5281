"""Each operation against PyTorch: its values, its gradients and what it writes.

The cases of a subject share one export and one compilation. Each has its own copy of the input,
so that a wrong gradient names its case.
"""

import warnings

import pytest

from layerkit.interop import from_torch
from tests.support import normal

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.nn.utils import parametrizations, prune  # noqa: E402

from tests.interop import comparison  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore:Using padding='same'", "ignore:LSTM with projections"
)

SIGNAL, IMAGE, VOLUME, MATRIX = (2, 4, 7), (2, 4, 5, 6), (2, 4, 3, 4, 5), (4, 6)
INDICES = torch.tensor([[2, 0, 1], [1, 3, 0]])


def on(shape, **cases):
    return {name: (shape, case) for name, case in cases.items()}


def module_of(function, **members):
    return comparison.Calling(function, **members)


def kinks(x):
    """Whole numbers, which lie on the kinks, with a slope of one."""
    return x + ((2 * x).round() - x).detach()


def activations():
    names = """ReLU ReLU6 LeakyReLU PReLU ELU SELU GELU SiLU Mish Sigmoid LogSigmoid Tanh Hardtanh
        Softplus Softsign Softshrink Hardshrink Tanhshrink Hardsigmoid Hardswish GLU"""
    layers = {name: getattr(nn, name)() for name in names.split()}
    return on(
        MATRIX,
        **layers,
        CELU=nn.CELU(0.7),
        RReLU=nn.RReLU(0.2, 0.2),
        Threshold=nn.Threshold(0.3, 2.0),
        tanh_gelu=nn.GELU("tanh"),
        sharp_softplus=nn.Softplus(3, 2),
        Softmax=nn.Softmax(0),
        Softmin=nn.Softmin(1),
        LogSoftmax=nn.LogSoftmax(-1),
        in_place=lambda x: F.silu(F.leaky_relu_(x * 1) + F.elu_(x * 1), inplace=True),
        at_kinks=lambda x: [
            f(kinks(x)) for f in (F.relu, F.leaky_relu, F.relu6, F.hardtanh, torch.abs, F.elu)
        ],
        clamp_at_kinks=lambda x: kinks(x).clamp(-1, 2),
    ) | on(VOLUME, channel_slopes=nn.PReLU(4))


def elementwise():
    anywhere = """atan asinh ceil cos cosh erf erfc exp exp2 expm1 floor frac i0 neg round sign sin
        sinc sinh square tanh trunc"""
    inside = "acos asin atanh digamma erfinv lgamma log log10 log1p log2 logit reciprocal rsqrt tan"
    binary = "atan2 copysign fmax fmin fmod hypot logaddexp maximum minimum remainder"
    return on(
        (2, 3),
        anywhere=lambda x: {name: getattr(torch, name)(x) for name in anywhere.split()},
        inside=lambda x: {name: getattr(torch, name)(x.sigmoid()) for name in inside.split()},
        binary=lambda x: {name: getattr(torch, name)(x[0], x[1]) for name in binary.split()},
        arithmetic=lambda x: (1 - x, 2 / x, torch.add(x, x[0], alpha=3), x.sub(2, alpha=2) * 2**40),
        powers=lambda x: (x**2, x**3.0, x.abs() ** 0.5, x.abs() ** -0.5, 2**x, x.abs() ** x),
        rounding=lambda x: [
            y.div(2, rounding_mode=mode)
            for y in (x * 5, (x * 5).long())
            for mode in ("floor", "trunc")
        ],
        promotion=lambda x: (
            (x > 0) * 2.5,
            (x * 3).long() / 2,
            (x > 0) + (x > 1),
            x.half().float(),
        ),
        comparisons=lambda x: ((x >= 0) & ~(x < 1) | (x == x[0]) ^ (x != 0), x.isnan(), x <= 0),
        choices=lambda x: (torch.where(x > 0, x, 2.0), x.masked_fill(x < 0, -torch.inf).exp()),
        limits=lambda x: (
            x.clamp(min=0),
            x.clamp(x[0], x[0] + 1),
            x.clamp_max(0.2),
            x.nan_to_num(),
        ),
        int64_limit=lambda x: x.long().masked_fill(x < 0, torch.iinfo(torch.int64).min) < -9,
        fused=lambda x: (x.lerp(x[0], 0.3), x.addcmul(x, x, value=2), x.addcdiv(x, x.exp())),
    )


def reductions():
    return on(
        SIGNAL,
        sums=lambda x: (
            x.sum(),
            x.sum((0, 2), keepdim=True),
            x.mean(-1),
            (x > 0).sum(1),
            x.prod(0),
        ),
        extremes=lambda x: (x.max(), x.amin((0, 1)), x.argmax(1), x.argmin(), x.min(2, True)),
        ties=lambda x: (kinks(x).max(2), kinks(x).amax(2)),
        spreads=lambda x: (x.var(), x.std(1), x.var(2, False), torch.var_mean(x, 1, correction=2)),
        spread_and_mean=lambda x: torch.std_mean(x, (0, 2), keepdim=True),
        norms=lambda x: [x.norm(p, 2) for p in (1, 2, 3, torch.inf)] + [F.normalize(x), x.norm()],
        norm_of_zero=lambda x: (x - x.detach()).norm(dim=1) + x[:, 0],
        running=lambda x: (x.cumsum(1), x.cumprod(0), x.logsumexp(1), x.logcumsumexp(0)),
        orders=lambda x: (x.sort(1, True), x.topk(2), x.argsort(stable=True), x.median(1)),
        logic=lambda x: ((x > 0).all(0), (x > 2).any()),
    )


def moves():
    return on(
        IMAGE,
        reshapes=lambda x: x.flatten(1).unflatten(1, (2, -1))[None].squeeze().reshape(3, -1).t(),
        transposes=lambda x: x.permute(3, 0, 2, 1).transpose(0, -1).movedim(1, 2).mT.contiguous(),
        slices=lambda x: (x[1, -3:, ::2, 1:99], x.narrow(2, -3, 2), x[:, 3:1], x.flip(0, 3)),
        parts=lambda x: (x.chunk(3, 2), x.split([1, 3], 1), x.unbind(), x.tensor_split(4, 3)),
        joins=lambda x: (torch.cat([x, x > 0, torch.empty(0)], 1), torch.stack([x, x], -1)),
        copies=lambda x: (
            x[:, :1].expand_as(x),
            x.repeat(2, 1, 1, 1, 2),
            x.repeat_interleave(2, 1),
        ),
        roll=lambda x: x.roll((1, -2), (2, 3)),
        triangles=lambda x: (x.tril(), x.triu(1), x.diagonal(1, 1, 3), x[0, 0].diag_embed()),
        windows=lambda x: x.unfold(2, 3, 2),
        Unfold=nn.Unfold(2, dilation=2, padding=1, stride=2),
        Fold=lambda x: F.fold(x.flatten(2), (6, 7), 2),
        PixelShuffle=nn.PixelShuffle(2),
        PixelUnshuffle=lambda x: F.pixel_unshuffle(x[:, :, :4], 2),
        ChannelShuffle=nn.ChannelShuffle(2),
        creation=lambda x: (
            x * torch.arange(6) + torch.linspace(0, 1, 6) + torch.eye(5, 6) + x.new_full((1,), 2),
            torch.arange(1.0, 3.0, 0.5) * torch.tensor([1, 2, 3, 4]) + torch.ones(4),
            torch.meshgrid(torch.arange(2), torch.arange(3), indexing="xy"),
        ),
    )


def padding():
    cases = {}
    for rank, shape in enumerate((SIGNAL, IMAGE, VOLUME), 1):
        for mode in ("constant", "reflect", "replicate", "circular"):
            amounts = (2, 1, -1, 2, 1, 0)[: 2 * rank]
            cases[f"{mode} {rank}"] = shape, lambda x, a=amounts, m=mode: F.pad(x, a, m)
    return cases | on(SIGNAL, value=nn.ConstantPad1d((1, -2), 3.5))


def indexing():
    def bag(mode, **options):
        layer = nn.EmbeddingBag(4, 3, mode=mode, **options)
        offsets = torch.tensor([0, 2, 2])
        return module_of(lambda m, x: m.bag(INDICES.flatten(), offsets) * x[0, 0], bag=layer)

    def table(**options):
        layer = nn.Embedding(5, 6, **options)
        return module_of(lambda m, x: m.table(INDICES) * x[0], table=layer)

    return on(
        MATRIX,
        read=lambda x: (x[INDICES], x[:, INDICES], x[INDICES, -INDICES], x[[0, 2]]),
        select=lambda x: (x.index_select(1, INDICES[0]), x.gather(1, INDICES)),
        scatter=lambda x: (x.scatter(1, INDICES, x[2:, 3:]), x.scatter(0, INDICES, 2.0)),
        scatter_add=lambda x: (
            x.scatter_add(0, INDICES // 2, x[2:, 3:]),
            x.index_add(0, INDICES[0], x[1:]),
        ),
        scatter_reduce=lambda x: [
            x.scatter_reduce(0, INDICES // 2, 2 * x[2:, :3], how, include_self=own)
            for how, own in (("mean", False), ("amax", True), ("sum", False))
        ],
        masked_scatter=lambda x: x.masked_scatter(x > 0, x.exp()),
        one_hot=lambda x: F.one_hot(x.argmax(1), 6) * x,
        bucketize=lambda x: torch.bucketize(x, torch.tensor([-1.0, 0.0, 1.0])) * x,
        padding_row=table(padding_idx=1),
        by_frequency=table(scale_grad_by_freq=True),
        max_norm=table(max_norm=1.0),
        bag_sum=bag("sum"),
        bag_mean=bag("mean", padding_idx=1),
        bag_max=bag("max"),
    )


def writes():
    def through_views(x):
        y = x * 1
        row, flat = y[1], y.view(-1)
        y[:, 2:4] *= 2
        y.t()[0] = x[:, 5].exp()
        y.narrow(0, 2, 2).add_(x[:2])
        y.diagonal().zero_()
        return y, row, flat.unsqueeze_(0)

    def at_indices(x):
        y = x.clone()
        y[y < -1] = 0.5
        y[:, x[0] > 0] = x[:, :1]
        y[INDICES[0]] += 1
        y[1, INDICES[1]] = x[0, :3]
        return y

    def whole_numbers(x):
        mask, counts = torch.zeros(4, 6, dtype=torch.bool), torch.zeros(4, 6, dtype=torch.long)
        mask[1:3, ::2] = True
        mask |= x > 1
        counts.t()[2] += 3
        return x * mask + counts

    def unrecorded(x):
        y = x * 2
        with torch.no_grad():
            scale = y.abs().mean()
            torch.add(y, 1, out=(shifted := torch.empty(4, 6)))
            y[0] += 1
            shifted.chunk(2)[1].relu_()
        return y / scale + shifted * x + x.detach() * x + x.data

    def keeps_averages(module, x):
        module.average = 0.9 * module.average + 0.1 * x.detach().mean(0)
        module.calls += 1
        module.fc.weight.data = module.fc.weight.data.renorm(2, 0, 0.25)
        return module.fc(x - module.average) * module.calls

    buffers = {"average": nn.Buffer(torch.ones(6)), "calls": nn.Buffer(torch.tensor(2))}
    return on(
        MATRIX,
        through_views=through_views,
        at_indices=at_indices,
        whole_numbers=whole_numbers,
        unrecorded=unrecorded,
        keeps_averages=module_of(keeps_averages, fc=nn.Linear(6, 2), **buffers),
    )


def convolutions():
    return (
        on(
            SIGNAL,
            strided=nn.Conv1d(4, 3, 3, 2, 2, 2),
            same=nn.Conv1d(4, 4, 4, padding="same", groups=4),
            circular=nn.Conv1d(4, 2, 3, padding=1, padding_mode="circular"),
            up=nn.ConvTranspose1d(4, 2, 3, 2, 1, 1),
            long_output_padding=nn.ConvTranspose1d(4, 2, 2, 1, 0, 2, dilation=3),
            much_padding=nn.ConvTranspose1d(4, 2, 2, 2, 3),
        )
        | on(
            IMAGE,
            grouped=nn.Conv2d(4, 6, (2, 3), (2, 1), (0, 3), groups=2, bias=False),
            reflect=nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"),
            grouped_up=nn.ConvTranspose2d(4, 6, (3, 2), 2, (1, 0), groups=2),
        )
        | on(VOLUME, cube=nn.Conv3d(4, 2, 3, padding=1), cube_up=nn.ConvTranspose3d(4, 2, 2, 2))
        | on(IMAGE[1:], unbatched=nn.Conv2d(4, 2, 3, padding="valid"))
    )


def pools():
    cases = {}
    for rank, shape in enumerate((SIGNAL, IMAGE, VOLUME), 1):
        size = (3, 2, 4)[:rank]

        def layer(name, *args, rank=rank, **options):
            return getattr(nn, f"{name}{rank}d")(*args, **options)

        layers = {
            "max": layer("MaxPool", 3, 2, 1, ceil_mode=True),
            "average": layer("AvgPool", 3, 2, 1, ceil_mode=True, count_include_pad=rank == 2),
            "adaptive average": layer("AdaptiveAvgPool", size),
            "adaptive max": layer("AdaptiveMaxPool", size, return_indices=True),
            "unpool": module_of(
                lambda m, x: m.unpool(*m.pool(x), x.shape),
                pool=layer("MaxPool", 2, return_indices=True),
                unpool=layer("MaxUnpool", 2),
            ),
        }
        if rank > 1:
            samples = torch.rand(2, 4, rank)
            window = (1, 2, 2)[-rank:]
            layers["fractional"] = layer("FractionalMaxPool", window, 2, _random_samples=samples)
        cases |= {f"{name} {rank}": (shape, case) for name, case in layers.items()}
    return cases | on(
        IMAGE,
        dilated=nn.MaxPool2d(2, 1, dilation=2),
        divisor=nn.AvgPool2d(3, 2, 1, ceil_mode=True, divisor_override=5),
        power=nn.LPPool2d(2, 2),
        whole=nn.AdaptiveAvgPool2d(1),
        even=nn.AdaptiveMaxPool2d((None, 3)),
    )


def norms():
    return (
        on(
            SIGNAL,
            batch=nn.BatchNorm1d(4, momentum=0.3),
            cumulative=nn.BatchNorm1d(4, momentum=None),
            frozen=nn.BatchNorm1d(4).eval(),
            tracked=nn.InstanceNorm1d(4, track_running_stats=True),
            tracked_eval=nn.InstanceNorm1d(4, affine=True, track_running_stats=True).eval(),
            layer=nn.LayerNorm((4, 7)),
            rms=nn.RMSNorm(7),
            local=nn.LocalResponseNorm(3, alpha=0.5),
        )
        | on(IMAGE, untracked=nn.BatchNorm2d(4, affine=False, track_running_stats=False))
        | on(VOLUME, instance=nn.InstanceNorm3d(4, affine=True), group=nn.GroupNorm(2, 4))
        | on(MATRIX, rows=nn.BatchNorm1d(6), unbatched=nn.InstanceNorm1d(4))
    )


def interpolation():
    cases = {}
    linear = ("linear", "bilinear", "trilinear")
    for rank, shape in enumerate([(1, 2, 7), (1, 2, 5, 6), (1, 2, 3, 4, 5)], 1):
        options = [
            {"mode": mode} for mode in ("nearest", "nearest-exact", "area", linear[rank - 1])
        ]
        options += [{"mode": linear[rank - 1], "align_corners": True}]
        if rank == 2:
            options += [{"mode": "bicubic", "align_corners": corners} for corners in (False, True)]
            options += [{"mode": m, "antialias": True} for m in ("bilinear", "bicubic", "lanczos")]
        for option in options:
            for size in ({"size": (4, 9, 2)[:rank]}, {"scale_factor": (1.7, 0.6, 2.0)[:rank]}):
                case = option | size
                cases[f"{rank} {case}".replace(".", ",")] = (
                    shape,
                    lambda x, case=case: F.interpolate(x, **case),
                )
    return cases


def sampling():
    def warp(rank, *options):
        grid = nn.Parameter(torch.randn(2, *(3, 2, 2)[:rank], rank))
        return module_of(lambda m, x: F.grid_sample(x, m.grid, *options), grid=grid)

    return on(
        IMAGE,
        zeros=warp(2, "bilinear", "zeros", False),
        nearest=warp(2, "nearest", "reflection", True),
        cubic=warp(2, "bicubic", "border", False),
        reflection=warp(2, "bilinear", "reflection", False),
        affine=lambda x: F.affine_grid(x[:, 0, :2, :3], x.shape, align_corners=False),
    ) | on(VOLUME, volume=warp(3, "bilinear", "border", True))


def recurrent():
    def from_state(module, x):
        return module.layer(x, (x[:1, :, :2].contiguous(), x[1:, :, 2:4].contiguous()))

    return on(
        SIGNAL,
        lstm=nn.LSTM(7, 3, 2, batch_first=True, bidirectional=True),
        projected=nn.LSTM(7, 3, proj_size=2, bidirectional=True),
        from_state=module_of(from_state, layer=nn.LSTM(7, 2, bias=False)),
        gru=nn.GRU(7, 3),
        rnn=nn.RNN(7, 3, nonlinearity="relu"),
    ) | on(
        MATRIX,
        unbatched=nn.RNN(6, 2),
        lstm_cell=nn.LSTMCell(6, 2),
        gru_cell=nn.GRUCell(6, 2),
        rnn_cell=nn.RNNCell(6, 2),
    )


def products():
    square = lambda x: x[:, :4] + 3 * torch.eye(4)  # noqa: E731
    return on(
        MATRIX,
        Linear=nn.Linear(6, 2),
        Bilinear=module_of(lambda m, x: m.layer(x, x[:, :2]), layer=nn.Bilinear(6, 2, 3)),
        products=lambda x: (x @ x.T, x @ x[0], x[0].outer(x[1]), torch.addmm(x[0], x.T, x, beta=2)),
        einsum=lambda x: (torch.einsum("ij,kj->ik", x, x), torch.tensordot(x, x, ([0], [0]))),
        distances=lambda x: (torch.cdist(x[:2], x[2:]), F.cosine_similarity(x, x.exp())),
        pairwise=lambda x: F.pairwise_distance(x[:2], x[2:]),
        solves=lambda x: (square(x).inverse(), torch.linalg.solve(square(x), x), square(x).det()),
        spectra=lambda x: (
            torch.fft.irfft(torch.fft.rfft(x) * 2j, norm="ortho"),
            torch.view_as_real(torch.fft.ifft(torch.fft.fft2(x))),
            torch.stft(x, 4, window=torch.hann_window(4), return_complex=True).abs(),
        ),
    )


def attention():
    hidden = torch.tensor([[False, False, True], [False, False, False]])
    blind = torch.tensor([[False] * 5, *[[True, False, True, True, False]] * 4])
    attend = F.scaled_dot_product_attention
    heads = nn.MultiheadAttention(4, 2, add_bias_kv=True, batch_first=True)
    transformer = nn.Transformer(4, 2, 1, 1, 8, dropout=0.0, batch_first=True).eval()
    return on(
        IMAGE,
        causal=lambda x: attend(x, x, x, is_causal=True, scale=0.3),
        blind_query=lambda x: attend(x, x, x, blind),
        additive=lambda x: attend(x, x, x, x[..., :5].masked_fill(~blind, -torch.inf)),
        grouped=lambda x: attend(x, x[:, :2], x[:, 2:], enable_gqa=True),
    ) | on(
        (2, 3, 4),
        heads=module_of(lambda m, x: m.heads(x, x, x, key_padding_mask=hidden), heads=heads),
        transformer=module_of(
            lambda m, x: m.net(x, x, src_key_padding_mask=hidden), net=transformer
        ),
    )


def parametrized():
    return on(
        MATRIX,
        weight_norm=parametrizations.weight_norm(nn.Linear(6, 3)),
        old_weight_norm=nn.utils.weight_norm(nn.Linear(6, 3), dim=None),
        spectral_norm=parametrizations.spectral_norm(nn.Linear(6, 3)),
        old_spectral_norm=nn.utils.spectral_norm(nn.Linear(6, 3)),
        pruned=prune.l1_unstructured(nn.Linear(6, 3), "weight", 0.5),
        householder=parametrizations.orthogonal(nn.Linear(6, 3)),
        exponential=parametrizations.orthogonal(nn.Linear(6, 6)),
        cayley=parametrizations.orthogonal(nn.Linear(6, 6), orthogonal_map="cayley"),
    )


def losses():
    labels, signs = torch.tensor([1, 5, -100, 0]), torch.tensor([1.0, -1.0, 1.0, -1.0])
    targets = torch.randn(2, 6)
    pairs = "mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss soft_margin_loss"
    return on(
        MATRIX,
        cross_entropy=lambda x: F.cross_entropy(x, labels, torch.arange(6.0), label_smoothing=0.1),
        binary=lambda x: (
            F.binary_cross_entropy_with_logits(x[:2], x[2:].sigmoid()),
            F.binary_cross_entropy(x[:2].sigmoid(), x[2:].sigmoid()),
        ),
        pairs=lambda x: [getattr(F, name)(x[:2], targets) for name in pairs.split()],
        divergence=lambda x: F.kl_div(x.log_softmax(1), x.softmax(0), reduction="batchmean"),
        margins=lambda x: (
            F.triplet_margin_loss(x[:1], x[1:2], x[2:3], margin=5.0),
            F.cosine_embedding_loss(x, x.exp(), signs),
            F.multi_margin_loss(x, labels.clamp(min=0)),
        ),
    )


def spellings():
    """Other names of operations, and the forms that only a decomposition or TorchScript calls."""
    aten, weight = torch.ops.aten, torch.ones(2, 4, 2).cumsum(1)

    def bits(x):
        n = (3 * x).long()
        return n & 5, n | 5, n ^ 5, n << 2, n >> 1

    return on(
        SIGNAL,
        moves=lambda x: (x.swapaxes(0, 1), x.swapdims(0, 2), x.moveaxis(0, 2), aten.alias(x)),
        joins=lambda x: (torch.concat([x, x], 1), torch.concatenate([x, x], 2)),
        softmaxes=lambda x: (torch.special.softmax(x, 1), torch.special.log_softmax(x, 1)),
        copies=lambda x: (x.clip(-1, 1), x.half().type_as(x), x.detach().requires_grad_()),
        bytes=lambda x: x.detach().view(torch.int16),
        choices=lambda x: (torch.where(x > 0, 1.0, x), torch.where(x > 0, 1.0, 2.0)),
        bits=bits,
        convolutions=lambda x: (
            aten._convolution(
                x, weight, None, [1], [0], [1], False, [0], 1, False, False, True, True
            ),
            aten._convolution_mode(x, weight, None, [1], "valid", [1], 1),
        ),
    ) | on(
        (3, 3),
        matrices=lambda x: (
            x.det(),
            x.slogdet(),
            x.inverse(),
            x.matrix_exp(),
            torch.linalg.matrix_exp(x),
        ),
    )


def inner_forms():
    """What PyTorch's public functions call, and a traced or decomposed program may hold."""
    aten, prims = torch.ops.aten, torch.ops.prims

    def conjugates(x):
        z = torch.complex(x, x.exp())
        forms = aten.conj, aten._conj, aten.conj_physical, aten._conj_physical
        return [(f(z).resolve_conj() * z.exp()).real.resolve_neg() for f in forms]

    def draws(x):
        """Only what every draw has in common can be compared."""
        tiny = x.detach() * 0
        return (
            *(torch.rand(3).floor(), torch.rand_like(x).floor(), torch.randperm(5).sort()[0]),
            *(torch.normal(2.0, tiny), aten.normal_functional(tiny, 2.0, 0.0)),
            aten.native_dropout(x, 0.5, False),
        )

    def bags(x):
        arguments = x.detach(), INDICES.flatten(), torch.tensor([0, 2]), False, 0, False, None
        return aten._embedding_bag_forward_only(*arguments)[0]

    cases = {
        f"{kind} {rank}": (
            shape,
            lambda x, name=f"{kind}_pad{rank}d", rank=rank: getattr(aten, name)(x, [1, 2] * rank),
        )
        for kind in ("reflection", "replication")
        for rank, shape in enumerate((SIGNAL, IMAGE, VOLUME), 1)
    }
    return cases | on(
        MATRIX,
        conjugates=conjugates,
        draws=draws,
        bags=bags,
        distances=lambda x: (
            aten._cdist_forward(x[:2], x[2:], 2.0, 2),
            aten._pdist_forward(x, 2.0),
        ),
        slopes=lambda x: aten._prelu_kernel(x, x[:1].exp()),
        reshape=lambda x: aten._reshape_alias(x, (24,), (1,)),
        primitives=lambda x: (
            prims.broadcast_in_dim(x.detach(), (2, 4, 6), (1, 2)),
            prims.convert_element_type(x.detach(), torch.int16),
        ),
        median=lambda x: x.median(),
        scalar=lambda x: torch.scalar_tensor(2.0).add_(x.sum()),
        negative=lambda x: aten.resolve_neg.default(torch.complex(x, x).conj().imag),
        flag=lambda x: aten.requires_grad_.default(x.detach(), False),
        pixels=lambda x: F.nll_loss(x.reshape(1, 4, 2, 3), INDICES[None]),
        scatter=lambda x: aten.scatter.value_reduce(x.detach(), 1, INDICES, 2.0, reduce="add"),
        fresh=lambda x: aten.lift_fresh_copy(x.detach()),
    )


def large_constants():
    """Smaller ones are computed by PyTorch, once."""
    count = 5_000_000
    makers = {
        "arange": lambda: torch.arange(count),
        "steps": lambda: torch.arange(1.0, count / 2, 0.5),
        "linspace": lambda: torch.linspace(-1, 2, count),
        "eye": lambda: torch.eye(2200, 2300).flatten(),
        "ones": lambda: torch.ones(count),
        "zeros": lambda: torch.zeros(count),
        "full": lambda: torch.full((count,), 2.5),
        "empty": lambda: torch.empty(count).fill_(2),
        "strided": lambda: torch.empty_strided((count,), (1,)).fill_(3),
        "permuted": lambda: torch.empty_permuted((count,), (0,)).fill_(4),
    }
    every = 2301 * 500
    return on((5,), **{name: lambda x, f=f: f()[::every] * x for name, f in makers.items()})


class SideBySide(nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.cases = cases
        self.layers = nn.ModuleDict({k: v for k, v in cases.items() if isinstance(v, nn.Module)})

    def forward(self, *inputs):
        return {name: case(x) for (name, case), x in zip(self.cases.items(), inputs, strict=True)}


SUBJECTS = [
    *(activations, elementwise, reductions, moves, padding, indexing, writes, convolutions, pools),
    *(norms, interpolation, sampling, recurrent, products, attention, parametrized, losses),
    *(spellings, inner_forms, large_constants),
]


def model_of(subject, without=()):
    """The model that holds a subject's cases, its inputs, and the cases' names."""
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        cases = {name: case for name, case in subject().items() if name not in without}
    net = comparison.randomised(SideBySide({name: case for name, (_, case) in cases.items()}))
    inputs = [normal(shape, seed=seed) for seed, (shape, _) in enumerate(cases.values())]
    return net, inputs, list(cases)


def in_core_aten(net, inputs):
    with warnings.catch_warnings(action="ignore"):
        return torch.export.export(net, tuple(map(torch.tensor, inputs))).run_decompositions()


@pytest.mark.parametrize("subject", SUBJECTS)
def test_as_in_pytorch(subject):
    net, inputs, names = model_of(subject)
    comparison.assert_matches(net, *inputs, names=names)


IN_CORE_ATEN = [
    *(norms, activations, elementwise, reductions, moves, padding, indexing, convolutions, pools),
    *(interpolation, sampling, recurrent, attention, losses),
]
NOT_IN_CORE_ATEN = (
    # A user's own export cannot read a count in Python.
    "cumulative",
    # `run_decompositions` drops `detach` and `no_grad`, and so changes these gradients itself.
    *("max_norm", "at_kinks", "clamp_at_kinks", "ties", "norm_of_zero"),
    # Its program has NaN for the gradient of a query that sees no key.
    *("blind_query", "additive"),
)


@pytest.mark.parametrize(
    "subject", [norms, *(pytest.param(each, marks=pytest.mark.slow) for each in IN_CORE_ATEN[1:])]
)
def test_after_run_decompositions(subject):
    net, inputs, names = model_of(subject, without=NOT_IN_CORE_ATEN)
    model = from_torch(in_core_aten(net, inputs))
    comparison.assert_matches(net, *inputs, model=model, names=names)
