"""Complex arithmetic, Fourier transforms and framing, as the interpreter runs them."""

import pytest
import torch
import torch.nn.functional as F
from torch import fft, randn
from torch.export import Dim

import lowerdeck as ld
from lowerdeck.ir import check_graph, ops, run_graph
from lowerdeck.passes import apply_rewrites, simplify
from lowerdeck.passes.decompositions.fourier import fourier_by_linear
from lowerdeck.testing import assert_close

pairs = torch.view_as_real


@pytest.fixture
def check(imported):
    """Return a function that asserts that no complex tensor is left, and compares with PyTorch."""

    def check(function, *inputs, then=(), calls=(), **options):
        graph = imported(function, *inputs, **options)
        assert_close(run_graph(graph, inputs), function(*inputs), 1e-5)
        apply_rewrites(graph, [fourier_by_linear])
        simplify(graph, 1 << 22)
        check_graph(graph)
        assert not any(x.dtype.is_complex for node in graph for x in (*node.inputs, *node.outputs))
        assert {node.origin.op for node in graph if node.op is ops.aten} == set(calls)
        for call in (inputs, *then):
            assert_close(run_graph(graph, call), function(*call), 1e-5)
        return graph

    return check


def test_transforms_of_every_kind(check):
    def model(x):
        z = torch.complex(x, x.flip(1))
        spectra = fft.rfft(x), fft.rfft(x, 9, 1, "ortho"), fft.fft(x, dim=0), fft.rfft2(x)
        spectra += fft.ifft(z, 4), fft.fftn(z, norm="forward"), fft.ihfft(x)
        signals = fft.irfft(z), fft.irfft(z, 7, 1), fft.irfft2(z, (4, 9)), fft.hfft(z)
        return [pairs(each.resolve_conj()) for each in spectra], signals

    check(model, randn(2, 5, 6))


@pytest.mark.parametrize("length", [1024, 2 * 521, 16000])
def test_a_long_transform_is_folded_and_its_weights_stay_small(check, length):
    def model(x):
        spectrum = fft.rfft(x)
        return pairs(spectrum), fft.irfft(spectrum * spectrum.conj())

    graph = check(model, randn(2, length))
    assert max(x.type.max_elements for x in graph.constants()) <= max(length, 521**2)
    assert length == 2 * 521 or sum(x.type.max_bytes for x in graph.constants()) < 1 << 20


def test_real_bins_have_the_phase_of_pytorch(check):
    check(lambda x: fft.rfft(x).angle(), randn(8, 12), calls=["angle"])


def test_stft_options(check):
    def model(x):
        window = torch.hann_window(12)
        return [
            pairs(torch.stft(x, 16, return_complex=True, **options))
            for options in (
                {"hop_length": 5, "win_length": 12, "window": window},
                {"center": False, "normalized": True, "window": torch.hamming_window(16)},
                {"pad_mode": "constant", "onesided": False, "window": torch.ones(16)},
            )
        ]

    check(model, randn(2, 50))


def test_a_denoiser_masks_a_spectrum_and_inverts_it_at_any_length(check):
    def denoise(x):
        options = {"n_fft": 16, "hop_length": 4, "window": torch.hann_window(16)}
        spectrum = torch.stft(x.flatten(1), **options, return_complex=True)
        return torch.istft(spectrum * spectrum.abs().sigmoid(), **options)

    shapes = (({1: Dim.DYNAMIC(min=6, max=40)},),)
    check(denoise, randn(2, 10, 4), then=[[randn(2, 23, 4)]], dynamic_shapes=shapes)


def test_a_power_spectrum_takes_no_root(check):
    graph = check(lambda x: fft.rfft(x).abs() ** 2, randn(3, 8))
    assert not any(node.op is ops.sqrt for node in graph)


def test_complex_arithmetic(check):
    turns = torch.polar(torch.ones(4, 3), randn(4, 3))

    def model(x):
        z = torch.view_as_complex(x)
        w = torch.polar(z.real.abs() + 1, z.imag)
        results = z * turns, z / w, z / 2, 1j * z.real + w**2, torch.exp(1j * z.imag) - z.conj()
        results += (
            z @ w.T,
            z @ turns.T,
            torch.where(z.real > 0, z, w).mean(0),
            F.pad(z, (1, 2))[::2],
        )
        return [pairs(each) for each in (*results, torch.cat([z, w]).cumsum(0))]

    check(model, randn(4, 3, 2))


def test_a_write_to_a_view_changes_the_complex_tensor(check):
    def edit(x):
        z = fft.rfft(x)
        z.imag.mul_(2)
        z[:, 0] = 1j
        pairs(z)[:, 1] += 1
        return z.abs()

    check(edit, randn(2, 8))


def test_a_complex_result_is_refused_with_advice(imported):
    with pytest.raises(ld.UnsupportedError, match=r"`output_0` is complex64.*view_as_real"):
        imported(fft.rfft, randn(8))


def test_unfold_and_fold(check):
    def model(x):
        geometry = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": 1, "stride": (1, 2)}
        columns = F.unfold(x, **geometry)
        frames = x.unfold(3, 5, 2), x.unfold(2, 2, 3), x.flatten().unfold(0, 100, 1)
        return frames, x[0, 0, 0, 0].unfold(0, 1, 1), columns, F.fold(columns, (6, 10), **geometry)

    check(model, randn(2, 3, 6, 10))
