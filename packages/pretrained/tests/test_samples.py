"""Calibration data, in the forms that people save it."""

import numpy as np
import pytest
from PIL import ExifTags, Image
from scipy.io import wavfile

from lowerdeck import LowerdeckError
from lowerdeck_pretrained import samples


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_in_each_editors_encoding(tmp_path, encoding):
    (tmp_path / "notes.txt").write_bytes("Café “au lait”\r\n\r\n  Two\n".encode(encoding))
    (tmp_path / ".DS_Store").write_bytes(b"\0\1")
    assert samples.read_sentences([tmp_path], 9) == ["Café “au lait”", "Two"]


@pytest.mark.parametrize(("data", "reason"), [(b" \n", "holds no text"), (b"PK\0\0", "not a text")])
def test_a_file_without_text_is_refused(tmp_path, data, reason):
    (tmp_path / "notes").write_bytes(data)
    with pytest.raises(LowerdeckError, match=reason):
        samples.read_text([tmp_path / "notes"])


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [(np.uint8, 2**7, 128.5), (np.int16, 2**15, 0), (np.int32, 2**31, 0), (np.float32, 1, 0)],
)
def test_audio_of_each_sample_type_is_resampled_to_one_channel(tmp_path, dtype, scale, offset):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    stereo = np.stack([1.5 * tone(44100), 0.5 * tone(44100)], axis=1)
    wavfile.write(tmp_path / "a.wav", 44100, (stereo * scale + offset).astype(dtype))
    audio = samples.read_audio(tmp_path / "a.wav", 16000)
    np.testing.assert_allclose(audio[50:-50], tone(16000)[50:-50], atol=0.01)


def test_a_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("L", (40, 20)).save(tmp_path / "a.jpg", exif=exif)
    image = samples.read_image(tmp_path / "a.jpg")
    assert (image.size, image.mode) == ((20, 40), "RGB")


def test_files_of_the_wrong_kind_are_refused(tmp_path):
    (text := tmp_path / "notes.txt").write_text("Some words that are neither pixels nor sound.")
    np.save(array := tmp_path / "pixels.npy", np.zeros((2, 8, 8, 3), np.uint8))
    with pytest.raises(LowerdeckError, match="as an image"):
        samples.read_image(text)
    with pytest.raises(LowerdeckError, match="as audio"):
        samples.read_audio(text, 16000)
    with pytest.raises(LowerdeckError, match=r"floats of the shape \[3, 8, 8\]"):
        samples.read_arrays(array, (1, 3, 8, 8))


def test_samples_for_verifying_are_not_calibrated_on():
    kept, unseen = samples.held_out(range(40))
    assert sorted(kept + unseen) == list(range(40))
    assert len(unseen) == 5
    assert samples.held_out("abcd") == (list("abc"), list("abcd"))
