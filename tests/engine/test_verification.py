"""Verification passes honest rounding and catches faults that a large residual would hide."""

import pytest
import torch
from torch import nn

import kiln
from devkit.meter import relative_error
from devkit.toys import Residual, counted, last_reason, noise, seeded
from kiln.engine.ir import distance
from kiln.engine.runtime.engine import DEFAULT

pytestmark = pytest.mark.interpreted


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(64), nn.Linear(64, 192), nn.Linear(64, 64)

    def forward(self, x, angles):
        q, k, v = self.qkv(self.norm(x)).unsqueeze(1).chunk(3, -1)
        q, k = (t * angles.cos() + t.roll(1, -1) * angles.sin() for t in (q, k))
        return x + self.out(nn.functional.scaled_dot_product_attention(q, k, v).squeeze(1))


def without_rotation(kernel):
    return lambda inputs: kernel([torch.zeros_like(t) if t.shape == (32, 64) else t for t in inputs])


def with_one_nan(kernel):
    return lambda inputs: [t.index_fill(1, torch.tensor([0], device=t.device), torch.nan) for t in kernel(inputs)]


@pytest.fixture(scope="module")
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KILN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
    kiln.free_cache()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_faults_under_a_large_residual_are_caught(own_cache, monkeypatch, dtype):
    block = seeded(Rotary()).to(dtype)
    x, angles = (
        (noise(1, 32, 64) * (300 if dtype == torch.bfloat16 else 1e5)).to(dtype),
        noise(32, 64, seed=1).to(dtype),
    )
    backend = DEFAULT.backend(x.device)
    load = backend.load
    with torch.no_grad():
        expected = block(x, angles)
        assert relative_error(block(x, torch.zeros_like(angles)), expected) < max(torch.finfo(dtype).eps / 2, 2e-5)
    # Each fault costs a compile, and a NaN is the same in any precision.
    for fault in (without_rotation, with_one_nan) if dtype == torch.float32 else (without_rotation,):
        kiln.free_cache()
        with monkeypatch.context() as patch, counted() as rise:
            patch.setattr(backend, "load", lambda artifact, fault=fault: fault(load(artifact)))
            assert torch.equal(kiln.compile_module(block)(x, angles), expected)
        assert (rise["graph_calls"], rise["fallbacks"]) == (0, 1)
        assert "wrong result" in last_reason()
        assert not kiln.status()["graphs"]
    kiln.free_cache()
    with counted() as rise:
        assert relative_error(block(x, angles), expected) < torch.finfo(dtype).eps
    assert (rise["graph_calls"], rise["fallbacks"]) == (1, 0)


def test_distance_is_the_same_in_pieces_and_minds_infinities():
    large = torch.ones(3, 2**21 + 1)
    assert distance.between(large * 1.5, large).whole == pytest.approx(0.5, rel=1e-3)
    masked = torch.tensor([1.0, -torch.inf])
    assert distance.between(masked, masked)[:2] == (0, 0)
    for pair in ((torch.ones(2), masked), (masked, torch.ones(2))):
        assert distance.between(*pair)[:2] == (torch.inf, torch.inf)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)

    def forward(self, x):
        return self.layer(x).softmax(0)


class Deceived(Branching):
    def forward(self, x):
        # A trace takes the second way, which gives the program of the class above.
        return self.layer(x).softmax(0 if isinstance(x, torch._subclasses.FakeTensor) else 1)


def test_other_code_with_the_same_program_is_verified_again(own_cache):
    x = noise(4, 64)
    for kind, expected in ((Branching, (1, 1)), (Branching, (0, 1)), (Deceived, (1, 0))):
        kiln.free_cache()
        block = seeded(kind())
        with counted() as rise:
            torch.testing.assert_close(kiln.compile_module(block)(x), block.forward(x))
        assert (rise["verifications"], rise["graph_calls"]) == expected


def spreading_nan(kernel):
    """As Winograd's tiles do."""
    return lambda inputs: [t if t.isfinite().all() else torch.full_like(t, torch.nan) for t in kernel(inputs)]


def doubled(kernel):
    return lambda inputs: [2 * t for t in kernel(inputs)]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(("kind", "fault"), [(Residual, spreading_nan), (Branching, doubled)])
@pytest.mark.parametrize("where", ["input", "weights"])
def test_a_first_call_that_is_not_finite_decides_nothing_wrongly(tmp_path, monkeypatch, bad, kind, fault, where):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("KILN_AUDIT", "off")
    kiln.free_cache()
    block, x = kiln.compile_module(seeded(kind())), noise(4, 64)
    backend = DEFAULT.backend(x.device)
    monkeypatch.setattr(backend, "load", lambda artifact, load=backend.load: fault(load(artifact)))
    spoilt = x[0, :1] if where == "input" else block.layer.bias
    good = spoilt.clone()
    with torch.no_grad():
        spoilt.fill_(bad if where == "input" else torch.nan)
        block(x)
        spoilt.copy_(good)
    with counted() as rise:
        torch.testing.assert_close(block(x), block.forward(x))
    assert rise["graph_calls"] == (fault is spreading_nan)
    kiln.free_cache()
