"""Writing and reading FlatBuffers from schemas that are declared as data."""

import contextlib
import math
import tracemalloc

from hypothesis import given, settings
from hypothesis import strategies as st

from lowerdeck.backend import flatbuffer
from lowerdeck.backend.flatbuffer import (
    BOOL,
    BYTES,
    F64,
    I8,
    I32,
    STRING,
    U64,
    Table,
    Union,
    Vector,
)
from lowerdeck.errors import FormatError

SEEDED = settings(max_examples=150, deadline=None, derandomize=True, database=None)

LEAF = Table(flag=BOOL, unused=None, big=U64, small=I8)
ROOT = Table(
    name=STRING,
    choice=Union({"gone": None, "leaf": LEAF}),
    numbers=Vector(F64),
    count=I32,
    leaves=Vector(LEAF),
)

leaves = st.fixed_dictionaries(
    {"flag": st.booleans(), "big": st.integers(0, 2**64 - 1), "small": st.integers(-128, 127)}
)
roots = st.fixed_dictionaries(
    {
        "name": st.text(max_size=9),
        "choice": st.tuples(st.just("leaf"), leaves),
        "numbers": st.lists(st.floats(allow_nan=False), max_size=3),
        "count": st.integers(-(2**31), 2**31 - 1),
        "leaves": st.lists(leaves, max_size=3),
    }
)


@SEEDED
@given(roots)
def test_round_trip(value):
    assert flatbuffer.read(ROOT, flatbuffer.write(ROOT, value, b"TEST")) == value


def test_absent_fields_read_as_defaults():
    read = flatbuffer.read(ROOT, flatbuffer.write(ROOT, {}, b"TEST"))
    assert read == {"name": "", "choice": None, "numbers": [], "count": 0, "leaves": []}


@SEEDED
@given(roots, st.randoms(use_true_random=False))
def test_corrupt_bytes_give_a_table_or_a_format_error(value, rng):
    data = flatbuffer.write(ROOT, value, b"TEST")
    for _ in range(3):
        data[rng.randrange(len(data))] = rng.randrange(256)
    with contextlib.suppress(FormatError):
        assert (
            flatbuffer.read(ROOT, data[: rng.choice([len(data), len(data) // 2])]).keys()
            == value.keys()
        )


def test_bytes_are_aligned_and_the_header_is_left_free():
    table = Table(blobs=Vector(Table(data=BYTES)))
    contents = [b"", b"odd", b"a longer one"]
    data = flatbuffer.write(table, {"blobs": [{"data": x} for x in contents]}, b"TEST", 21)
    assert data[4:29] == b"TEST" + bytes(21)
    data[8:29] = b"\xff" * 21
    assert [bytes(blob["data"]) for blob in flatbuffer.read(table, data)["blobs"]] == contents
    assert data.index(b"odd") % 8 == data.index(b"a longer one") % 8 == 0


def test_large_buffers_are_copied_once():
    weights = memoryview(bytes(1 << 20))
    tracemalloc.start()
    data = flatbuffer.write(Table(blobs=Vector(BYTES)), {"blobs": [weights] * 9}, b"TEST")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 9 << 20 < len(data) <= peak < 1.05 * len(data)


def test_equal_shared_bytes_are_stored_once():
    table, blobs = Table(blobs=Vector(flatbuffer.SHARED_BYTES)), [b"same", b"other", b"same"]
    data = flatbuffer.write(table, {"blobs": blobs}, b"TEST")
    assert list(map(bytes, flatbuffer.read(table, data)["blobs"])) == blobs
    assert data.count(b"same") == 1


def test_equal_shapes_are_stored_once_and_the_sign_of_zero_is_kept():
    table = Table(shapes=Vector(Vector(I32)), left=Vector(F64), right=Vector(F64))
    value = {"shapes": [list(range(32))] * 100, "left": [0.0], "right": [-0.0]}
    data = flatbuffer.write(table, value, b"TEST")
    read = flatbuffer.read(table, data)
    assert read == value
    assert math.copysign(1, read["right"][0]) == -1
    assert len(data) < 700


def test_tables_without_fields_are_stored_once():
    value = {"leaves": [{}] * 100}
    data = flatbuffer.write(ROOT, value, b"TEST")
    assert flatbuffer.read(ROOT, data)["leaves"] == [{"flag": 0, "big": 0, "small": 0}] * 100
    assert len(data) < 500


@SEEDED
@given(st.permutations(["flag", "big", "small", "count"]), st.text(max_size=9))
def test_fields_are_aligned_in_any_order(names, text):
    table = Table(text=STRING, flag=BOOL, big=U64, small=I8, count=I32)
    fields = {"flag": True, "big": 0x0102030405060708, "small": -1, "count": 0x11121314}
    data = flatbuffer.write(table, {"text": text} | {name: fields[name] for name in names}, b"TEST")
    assert data.index(fields["big"].to_bytes(8, "little")) % 8 == 0
    assert data.index(fields["count"].to_bytes(4, "little")) % 4 == 0
