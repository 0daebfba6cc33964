"""Writing and reading the payload of the Ethos-U delegate, whole and damaged."""

import random
from dataclasses import replace

import pytest

from lowerdeck.errors import FormatError
from lowerdeck_ethosu import blob
from lowerdeck_ethosu.blob import Blob, IoTensor

BLOB = Blob(
    commands=b"COP1" + bytes(range(20)),
    constants=bytes(range(33)),
    scratch_bytes=64,
    inputs=[IoTensor((1, 1, 1, 2, 3, 4), 1, 0), IoTensor((1, 1, 1, 1, 1, 4), 2, 32)],
    outputs=[IoTensor((1, 1, 1, 1, 2, 2), 4, 48)],
)


def test_reads_what_it_writes():
    data = blob.write(BLOB)
    assert len(data) % 16 == 0
    assert blob.read(data) == BLOB


def test_shapes_get_leading_ones():
    written = blob.write(replace(BLOB, outputs=[IoTensor((2, 2), 4, 48)]))
    assert written == blob.write(BLOB)


def test_a_block_may_be_kept_as_named_data():
    data = bytearray(blob.write(replace(BLOB, constants=b"key")))
    data[data.index(b"weight_data") + 20] = 1
    assert blob.read(data, {"key": BLOB.constants}) == BLOB
    with pytest.raises(FormatError, match="`weight_data` refers to named data"):
        blob.read(data)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (b"vela_bin", b"vela_tin", "does not begin"),
        (b"cmd_data", b"cmd_date", "unknown block, 'cmd_date'"),
        (b"outputs", b"inputs\0", "lacks the block `outputs`"),
    ],
)
def test_wrong_blocks(old, new, reason):
    with pytest.raises(FormatError, match=reason):
        blob.read(blob.write(BLOB).replace(old, new))


def test_a_tensor_outside_the_scratch():
    with pytest.raises(FormatError, match="entry 0 of its `outputs` lies outside its 63 bytes"):
        blob.read(blob.write(replace(BLOB, scratch_bytes=63)))


def test_every_truncation_is_refused():
    data = blob.write(BLOB)
    for length in range(len(data)):
        with pytest.raises(FormatError, match="damaged"):
            blob.read(data[:length])


def test_random_damage_is_refused_or_stays_inside_the_scratch():
    generator, refused = random.Random(0), 0
    for _ in range(2000):
        data = bytearray(blob.write(BLOB))
        data[generator.randrange(len(data))] = generator.randrange(256)
        try:
            read = blob.read(data)
        except FormatError:
            refused += 1
        else:
            for tensor in (*read.inputs, *read.outputs):
                assert 0 <= tensor.offset < tensor.offset + tensor.size <= read.scratch_bytes
    assert 500 < refused < 1500
