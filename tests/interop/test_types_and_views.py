"""Inside a converted module, tensors have PyTorch's types, bits and shared memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from layerkit.interop import from_torch, torch_state_dict
from tests.support import normal

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from tests.interop.comparison import (  # noqa: E402
    Calling,
    assert_matches,
    assert_same_output,
    side_by_side,
)

pytestmark = pytest.mark.filterwarnings("error:Explicitly requested dtype")

AT_RUN_TIME = (jax.errors.JaxRuntimeError, ValueError)
X = normal((3, 4))


def plain(function, **members):
    return Calling(lambda _, *inputs: function(*inputs), **members)


def test_a_write_through_any_view():
    def parts(x):
        z = torch.zeros(3, 4, dtype=torch.cfloat)
        z.real, z.imag = 3 * x, 4 * x
        return z.abs()

    def pairs(x):
        z = torch.complex(x, x.exp())
        torch.view_as_real(z)[1:, :, 1] *= 2
        z.conj()[0] = z[1] * 1j
        z.conj().imag[2, 1:] = x[0, 1:]
        return torch.view_as_real(z)

    def as_complex(x):
        y = x * 1
        torch.view_as_complex(y.view(3, 2, 2))[:, 0] *= 1j
        return y

    def overlapping(x):
        y = x.detach().clone()
        y.unfold(1, 2, 1)[:, :2].fill_(5)
        return y * x

    def of_a_constant(x):
        table = torch.arange(4.0)
        first = x + table
        table[1:] += 1
        second = x + table
        table.view(2, 2)[0] = x[0, :2]
        return first, second, table

    functions = parts, pairs, as_complex, overlapping, of_a_constant
    side_by_side({function.__name__: plain(function) for function in functions}, X)


def test_a_write_to_the_bits_is_refused_and_a_read_follows_the_base():
    def writes(x):
        x.view(torch.int32).bitwise_and_(0x7FFFFFFF)
        return x

    def reads(x):
        bits = x.view(torch.int32)
        x.neg_()
        return bits

    assert (from_torch(plain(reads), X)(X) == (-X).view(np.int32)).all()
    with pytest.raises(NotImplementedError, match=r"writes through a view\(dtype\)"):
        from_torch(plain(writes), X)(X)


def test_a_boolean_mask_stays_boolean_and_a_boolean_scan_does_not():
    torch.manual_seed(0)
    heads = nn.MultiheadAttention(4, 2)
    net = Calling(lambda m, x, mask: m.heads(x, x, x, key_padding_mask=mask)[0], heads=heads)
    model = from_torch(net, X, np.zeros(3, np.float32))
    assert_same_output(model, net, X, np.array([False, True, False]))
    for net in (nn.Linear(4, 2), nn.Conv1d(3, 2, 2), nn.Sequential(nn.LayerNorm(4), nn.ReLU())):
        model = from_torch(net, X)
        np.testing.assert_allclose(model(X > 0), model(np.float32(X > 0)), atol=1e-6)


def test_a_complex_input_keeps_its_imaginary_part():
    assert from_torch(plain(torch.abs), X)(np.complex64([3 + 4j])) == 5


def test_64_bit_arithmetic_is_exact():
    def forward(m, x, ids):
        hashed = (ids * 1000003 + m.primes[0] * torch.tensor([2**40, 3, 5])) % 1000
        counts = torch.zeros(3, dtype=torch.long)
        counts[1:] += ids[1:] << 33
        large = (ids * 70001).cumsum(0)[1:] - (x[1:, 0].abs() * 2**40).long()
        sums = (
            (ids[None] % 99 * 3) @ ids[:, None],
            *(ids * 3).max(0),
            (ids * ids).sum(),
            (ids**2).max(),
            ids[:2].prod(),
        )
        twice, big = torch.tensor([0, 0, 1]), ids.new_full((3,), 2**30)
        sums += big.index_add(0, twice, big), big.index_put((twice,), big, accumulate=True)
        sums += big.scatter_add(0, twice, big), big.scatter_reduce(0, twice, big, "sum")
        others = [(each // 7 % 997).clamp(max=500) for each in (large, counts >> 32, *sums)]
        return m.table(hashed) * m.conv(x[None])[0], hashed, ids * ids > 2**35, *others

    layers = {"table": nn.Embedding(1000, 4), "conv": nn.Conv1d(3, 3, 1)}
    net, ids = (
        Calling(forward, primes=torch.tensor([2**20 + 7]), **layers),
        np.int32([30000, 7, 1 << 20]),
    )
    model = assert_matches(net, X, np.int64(ids))
    assert model(X, ids)[1].dtype == jnp.int32
    assert from_torch(plain(lambda n: n * 1000003 % 1000), ids)(ids)[0] == 0


def test_a_value_that_jax_cannot_hold_is_refused():
    net = Calling(lambda m, x: x, seen=nn.Buffer(torch.tensor(3_000_000_000)))
    with pytest.raises(ValueError, match=r"seen holds 3000000000.*jax_enable_x64"):
        from_torch(net, X)
    with jax.enable_x64(True):
        assert torch_state_dict(from_torch(net, X))["seen"] == 3e9
    model = from_torch(plain(lambda n: n * 1000), np.int64([1]))
    with pytest.raises(ValueError, match=r"argument 0 holds 3000000000"):
        model(np.int64([3e9]))
    assert model(np.int64([2e6])) == 2e9
    product = jax.vmap(from_torch(plain(lambda n: n @ n), np.int64([1, 1])))
    assert product(np.int32([[30000, 30000]])) == 18e8
    with pytest.raises(AT_RUN_TIME, match=r"result of matmul does not fit"):
        product(np.int32([[40000, 40000]])).block_until_ready()
    with pytest.raises(AT_RUN_TIME, match=r"a result .*jax_enable_x64"):
        model(np.int64([3e6])).block_until_ready()


def test_an_input_that_pytorch_cannot_differentiate_by():
    net = plain(nn.functional.binary_cross_entropy_with_logits)
    inputs = X, np.float32(X > 0), abs(X)
    assert_same_output(from_torch(net, *inputs), net, *inputs)


def test_an_assertion_on_values_is_kept():
    def forward(x):
        torch._assert_async(x.min() > 0, "Pass sizes.")
        return x.log()

    model = from_torch(plain(forward), X)
    assert_same_output(model, plain(forward), abs(X))
    with pytest.raises(AT_RUN_TIME, match=r"assertion of the source fails. Pass sizes"):
        model(X).block_until_ready()


def test_a_type_that_jax_lacks_is_named():
    with pytest.raises(NotImplementedError, match=r"no type like torch.complex32"):
        from_torch(plain(lambda x: torch.view_as_complex(x.half().view(6, 2)).real), X)


def test_constants_have_pytorchs_bits():
    def tables(x):
        steps = torch.arange(15.0)
        steps /= 14
        spaced = torch.linspace(0, 1, 23), torch.logspace(-3, 0, 9), torch.hann_window(7)
        return torch.arange(1 / 14, 1, 1 / 14), steps, *spaced, torch.arange(1, 9000).log2().floor()

    for ours, theirs in zip(from_torch(plain(tables), X)(X), tables(X), strict=True):
        np.testing.assert_array_equal(ours, theirs.numpy())
