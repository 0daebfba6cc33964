"""Fourier transforms run as FFTs in the emitted C, in float and in integers."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import fft, nn, randn

import lowerdeck as ld
from lowerdeck import testing
from lowerdeck.verification import relative_error
from models.audio import LogMel, SpectralGate, Stft, mel_filters

pytestmark = pytest.mark.usefixtures("cc")

pairs = torch.view_as_real


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def run(model, *inputs, **options):
    return testing.check(model, *inputs, target="hifi4", **options)


def macs(program):
    return program.report.to_dict()["estimate"]["macs"]


def in_integers(*inputs, scheme="int16x8", io="int16"):
    return ld.Quantize(scheme, [inputs], io=io)


def every_transform(x):
    """Return the forward and inverse transforms of rows, as real and as complex signals."""
    z, length = torch.complex(x, x.flip(0)), x.shape[-1]
    spectra = fft.rfft(x), fft.fft(x), fft.fft(z), fft.ifft(z)
    return *map(pairs, spectra), fft.irfft(z[:, : length // 2 + 1], length)


def check_lengths(lengths, is_integer, self_test):
    def model(*signals):
        return [every_transform(x) for x in signals]

    signals = [randn(2, length) for length in lengths]
    options = {"quantize": in_integers(*signals), "tolerance": 3e-4} if is_integer else {}
    program = run(model, *signals, **options or {"tolerance": 2e-6})
    code = "i16" if is_integer else "f32"
    assert program.report.kernel_calls[f"ld_fft_{code}"] == 2 * len(lengths)
    assert program.report.kernel_calls[f"ld_irfft_{code}"] == len(lengths)
    assert not any("matmul" in name or "conv" in name for name in program.report.kernel_calls)
    assert self_test(program, sanitized=True) == 0


@pytest.mark.parametrize("is_integer", [False, True])
def test_a_length_with_every_radix(is_integer, self_test):
    check_lengths([1680], is_integer, self_test)


@pytest.mark.long
@pytest.mark.parametrize("is_integer", [False, True])
@pytest.mark.parametrize(
    "lengths",
    [
        [1, 2, 3, 4, 5, 6, 8],
        [9, 25, 77],
        [320, 400, 480, 960],
        [441, 512, 514, 1021],
        [2048, 16000],
    ],
)
def test_further_lengths(lengths, is_integer, self_test):
    check_lengths(lengths, is_integer, self_test)


def test_axes_sizes_and_normalizations():
    def model(x):
        z = torch.complex(x, x.flip(1))
        spectra = fft.rfft(x, 9, 1, "ortho"), fft.fft(x, dim=0), fft.rfft2(x), fft.rfft(x[0, 0], 4)
        spectra += fft.ifft(z, 4), fft.fftn(z, norm="forward"), fft.ihfft(x), fft.ifft(x)
        signals = fft.irfft(z), fft.irfft(z, 7, 1), fft.irfft2(z, (4, 9)), fft.hfft(z)
        return [pairs(each.resolve_conj()) for each in spectra], signals

    assert not any("matmul" in name for name in run(model, randn(2, 5, 6)).report.kernel_calls)


def test_real_bins_have_the_phase_of_pytorch():
    run(lambda x: (fft.rfft(x).angle(), fft.rfft(x, 9).angle()), randn(8, 12))


@pytest.mark.parametrize("seed", [0, *map(long, range(1, 8))])
def test_random_stft_options(seed, self_test):
    draw = random.Random(seed)

    def options():
        length = draw.randint(4, 40)
        taps = draw.choice([length, draw.randint(2, length)])
        return {
            "n_fft": length,
            "hop_length": draw.randint(1, length + 3),
            "win_length": taps,
            "window": torch.rand(taps),
            "pad_mode": draw.choice(["reflect", "constant", "replicate", "circular"]),
            **{name: draw.random() < 0.6 for name in ("center", "normalized", "onesided")},
        }

    settings = [options() for _ in range(4)]

    def model(x):
        spectra = [torch.stft(x, **each, return_complex=True) for each in settings]
        return *map(pairs, spectra[:2]), spectra[2].abs(), spectra[3].abs() ** 2

    x = randn(draw.randint(1, 3), draw.randint(41, 120))
    quantize = in_integers(x) if seed % 2 else None
    program = run(model, x, quantize=quantize, tolerance=1e-3 if quantize else 1e-5)
    assert not any("mul" in name for name in program.report.kernel_calls)
    assert self_test(program, sanitized=True) == 0


@pytest.mark.parametrize(
    "model", [Stft(512), LogMel(512), SpectralGate(512)], ids=lambda model: type(model).__name__
)
def test_512_points_take_under_16_kilobytes(model):
    program = run(model, randn(1, 8000), tolerance=2e-6)
    assert program.report.memory.constant_bytes < 16_000
    assert macs(program) < 51 * 12_000


WINDOW, FILTERS = torch.hann_window(48), mel_filters(12, 64)


def spectrum(x):
    return torch.stft(x, 64, 16, 48, WINDOW, return_complex=True)


FRONT_ENDS = {
    "whisper": lambda x: (FILTERS @ spectrum(x)[..., :-1].abs() ** 2).clamp(min=1e-10).log10(),
    "torchaudio": lambda x: ((spectrum(x) / 3).abs().pow(2).mT @ FILTERS.T + 1e-3).mT.log(),
    "stacked": lambda x: (FILTERS @ pairs(spectrum(x)).pow(2).sum(-1)).log1p(),
    "unfolded": lambda x: F.linear(
        fft.rfft(x.unfold(1, 48, 20) * WINDOW, 64).abs(), FILTERS
    ).log2(),
    "without_dc": lambda x: (FILTERS[:, 1:] @ spectrum(2 * x)[:, 1:].abs() / 5 + 0.1).log(),
}


@pytest.mark.parametrize("name", [x if x == "whisper" else long(x) for x in FRONT_ENDS])
@pytest.mark.parametrize("is_integer", [False, True])
def test_a_front_end_is_one_kernel_however_it_is_written(name, is_integer, self_test):
    x = randn(2, 200)
    options = {"quantize": in_integers(x), "tolerance": 1e-3} if is_integer else {}
    program = run(FRONT_ENDS[name], x, **options)
    calls = program.report.kernel_calls
    assert calls[f"ld_spectrogram_{'i16' if is_integer else 'f32'}"] == 1
    unfused = ("matmul", "conv", "band_sums", "take", "concat", "pad", "sqrt", "table")
    assert not [name for name in calls if any(word in name for word in unfused)]
    assert not is_integer or self_test(program) == 0


@pytest.mark.long
def test_what_cannot_be_fused_is_still_right():
    dense, gains = randn(5, 33), torch.rand(13, 1)

    def model(x):
        z, frames = spectrum(x), x.unfold(1, 8, 16)
        masked = FILTERS @ (z.abs() * z.real.sigmoid())
        unlike = spectrum(x + 1).real[:, 1:] ** 2 + spectrum(x + 1).imag[:, :-1] ** 2
        over_time = spectrum(x + 2).abs() @ torch.eye(13)[:, ::3]
        return masked, unlike, over_time, dense @ spectrum(-x).abs(), fft.rfft(frames * gains).abs()

    calls = run(model, randn(2, 200)).report.kernel_calls
    assert calls["ld_band_sums_f32"] == 2
    assert calls["xa_nn_matmul_f32xf32_f32"]


def test_a_nan_reaches_the_frames_that_hold_it():
    x = randn(1, 1600)
    spoiled = x.index_fill(1, torch.tensor([700]), math.nan)
    model = LogMel(320)
    assert torch.equal(run(model, x).run(spoiled).isnan(), model(spoiled).isnan())


def tones(loudness):
    time = torch.arange(1600.0)
    return loudness * (torch.sin(time * (0.1 + torch.rand(()))) + 0.01 * randn(1, 1600))


def test_an_integer_log_mel_keeps_quiet_bands_and_survives_any_input(self_test):
    loudest = [torch.ones(1, 1600), -torch.ones(1, 1600), (-1.0) ** torch.arange(1600)[None]]
    signals = [*loudest, tones(0.9), tones(0.1), torch.zeros(1, 1600)]
    model, quantize = LogMel(400), ld.Quantize("int16x8", [(x,) for x in signals], io="int16")
    program = ld.compile(model, (loudest[1],), "hifi4", quantize=quantize)
    assert dict(program.report.kernel_calls).keys() <= {
        "ld_spectrogram_i16",
        "xa_nn_transpose_16_16",
    }
    assert self_test(program, sanitized=True) == 0
    for x in signals:
        # Down to 80 dB below the loudest band, the levels are right within 0.2 dB.
        floor = model(x).max() - 8 * math.log(10)
        ours, theirs = program.run(x).clamp(min=floor), model(x).clamp(min=floor)
        torch.testing.assert_close(ours, theirs, atol=0.02 * math.log(10), rtol=0)


@pytest.mark.parametrize(
    ("scheme", "io"),
    [
        ("int8", "int8"),
        ("int8", None),
        long("uint8", "uint8"),
        long("int16x8", "int16"),
        long("int16x8", None),
    ],
)
def test_a_quantized_model_with_its_front_end(scheme, io, self_test):
    model = nn.Sequential(
        LogMel(320, 16), nn.Conv1d(16, 8, 3), nn.ReLU(), nn.Conv1d(8, 4, 1)
    ).eval()
    batches = [(randn(1, 1600) / 8,) for _ in range(4)]
    program = run(model, *batches[0], quantize=ld.Quantize(scheme, batches, io=io))
    assert any("f32" in name for name in program.report.kernel_calls) == (io is None)
    assert program.report.kernel_calls[f"ld_spectrogram_{'i16' if io else 'f32'}"] == 1
    assert program.verify(per_layer=True).ok
    assert self_test(program) == 0


@pytest.mark.parametrize(("scheme", "io"), [long("int8", "int8"), ("int16x8", "int16")])
def test_an_integer_model_returns_to_samples(scheme, io, self_test):
    model, x = SpectralGate(320), randn(1, 3200) / 8
    program = ld.compile(model, (x,), "hifi4", quantize=in_integers(x, scheme=scheme, io=io))
    assert not any("f32" in name for name in program.report.kernel_calls)
    assert relative_error(program.run(x), model(x)) < (0.035 if io == "int8" else 1e-3)
    assert self_test(program) == 0


def test_a_length_with_a_huge_prime_factor_is_refused():
    with pytest.raises(ld.UnsupportedError, match="fft"):
        run(lambda x: fft.rfft(x).abs(), randn(4099))
