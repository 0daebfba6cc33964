import contextlib

from hypothesis import given, settings
from hypothesis import strategies as st

from lowerdeck.backend import flatbuffer
from lowerdeck.backend.flatbuffer import BOOL, F64, I8, I32, STRING, U64, Table, Union, Vector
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
