"""The stand-ins refuse what nnlib's guide rules out, and use all of their scratch."""

import re

from lowerdeck_hifi.c_sources import SOURCES

CONV = (
    "xa_nn_conv2d_std_v2_per_chan_sym8sxasym8s({out}, a, b, ones, 4, 4, 2, {kernel}, 2, 1, "
    "{stride}, 1, 0, 0, 1, 1, {offset}, {multipliers}, ones, 0, 0, {scratch}, -128, 127, NULL)"
)
DEPTHWISE = (
    "xa_nn_conv2d_depthwise_asym8uxasym8u(U(c), U(a), U(b), {bias}, 4, 4, 2, 2, 2, 1, 1, {stride}, "
    "0, 0, 1, 1, {offset}, -128, 1, 0, 0, 0, 0, scratch)"
)
FLOAT_CONV = (
    "xa_nn_conv2d_std_f32(F(c), F({input}), F(b), F(b), 2, 2, {channels}, 2, 2, 1, 1, 1, 0, 0, "
    "1, 1, 0, scratch)"
)
ADD = (
    "xa_nn_elm_add_broadcast_4D_asym8sxasym8s_asym8s({out}, S(1, 1, 2, 3), 0, {shift}, 1, {low}, "
    "127, a, S(1, 1, 2, 3), 0, 0, 1, b, S(1, 1, {rows}, 3), 0, 0, 1, 20)"
)
SELECT = (
    "xa_nn_elm_select_broadcast_4D_32x32_32(I(c), S(1, 1, 1, 2), I(a), S(1, 1, 1, 2), I(b), "
    'S(1, 1, 1, 1), (const uint8_t *)"{condition}", S(1, 1, 1, {size}))'
)
MEAN = (
    "xa_nn_reduce_mean_4D_asym8s_asym8s(c, S(1), a, S({size}), S({axis}), 1, 1, 1, 0, 1, 0, 0, "
    "scratch)"
)
POOL = "xa_nn_avgpool_8(c, a, 1, 300, 1, 1, {window}, 1, 1, 0, 0, 1, 1, 0, 0, scratch)"
POOL_16 = "xa_nn_avgpool_16(H(c), H({input}), 1, 4, 1, 1, 2, 1, 1, 0, 0, 1, 1, 0, 0, scratch)"
SOFTMAX = "xa_nn_vec_softmax_asym8s_16(H(c), {row}, {least_difference}, 1, 1, 5, scratch)"
CURVE = "xa_nn_vec_tanh_sym16s_sym16s(H({out}), H(a), {multiplier}, {shift}, 4)"
CELL = "xa_nn_lstm_cell_state_update_16(H(c), H({gate}), H(a), H(b), -15, {shift}, 0, 4)"
GROUPS = (
    "xa_nn_conv2d_per_chan_sym8sxasym8s(c, a, b, ones, 2, 2, 6, 1, 1, {depth}, {dilation}, 1, 2, "
    "1, 1, 0, 0, 2, 2, 0, ones, ones, 0, 0, scratch)"
)
LOG = "xa_nn_elm_logn_f32_f32(F({out}), F(a), 4)"

# For each argument, a value that nnlib takes and then those that it refuses.
CASES = {
    CONV: {
        "out": ["c", "a + 8", "NULL"],
        "kernel": [4, 5, 0],
        "stride": [2, 3],
        "offset": [128, -128],
        "multipliers": ["ones", "I(a)"],
        "scratch": ["scratch", "scratch + 8"],
    },
    DEPTHWISE: {"bias": ["ones", "NULL"], "stride": [2, 3], "offset": [-255, 1]},
    FLOAT_CONV: {"input": ["a", "a + 4"], "channels": [2, 3]},
    ADD: {"out": ["a", "a + 1"], "shift": [0, 1], "low": [126, 127], "rows": [1, 3]},
    SELECT: {"condition": [r"\1\0", r"\2\0"], "size": [2, 1]},
    MEAN: {"size": [1024, 1025], "axis": [0, -1]},
    POOL: {"window": [256, 257]},
    POOL_16: {"input": ["a", "a + 8"]},
    SOFTMAX: {"row": ["a + 8", "a + 5"], "least_difference": [-255, -40000]},
    LOG: {"out": ["c", "a"]},
    CURVE: {"out": ["c", "a"], "multiplier": [0, 3], "shift": [13, 14, -1]},
    CELL: {"gate": ["a", "c"], "shift": [-1, 0, -32]},
    GROUPS: {"depth": [3, 4, 2, 1], "dilation": [1, 2]},
}

# The stand-ins reproduce nnlib's inexact results.
POOL_OF_A_ROW = "xa_nn_{0}({1}(c), {1}(b), 1, {2}, 1, 1, {2}, 1, 1, 0, 0, 1, 1, 0, 0, scratch)"
QUIRKS = [
    f"F(b)[0] = NAN, F(b)[1] = 2, {POOL_OF_A_ROW.format('maxpool_f32', 'F', 2)}, F(c)[0] == 2",
    f"F(b)[0] = 41, F(b)[1] = 0, {POOL_OF_A_ROW.format('avgpool_f32', 'F', 41)}, F(c)[0] < 1",
    # The exact mean is 32639 and 99/199.
    "memset(b, 127, 2 * 199), H(b)[0] += 99, "
    f"{POOL_OF_A_ROW.format('avgpool_16', 'H', 199)}, H(c)[0] == 32640",
]

PROGRAM = """
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
{includes}
#define S(...) ((const int[]){{__VA_ARGS__}})
#define U(x) ((uint8_t *)(x))
#define H(x) ((int16_t *)(void *)(x))
#define I(x) ((int *)(void *)(x))
#define F(x) ((float *)(void *)(x))
#define EXPECT(status, ...) if ((__VA_ARGS__) != status) failures++, puts(#__VA_ARGS__);
#define MEMORY(name) static int8_t name[1 << 17] __attribute__((aligned(16)))
MEMORY(a); MEMORY(b); MEMORY(c); MEMORY(scratch);

int main(void)
{{
    int failures = 0, ones[] = {{1, 1}};
{checks}
    return failures;
}}
"""


def test_stand_ins_check_arguments_fill_scratch_and_copy_nnlibs_quirks(build_and_run, tmp_path):
    checks = []
    for call, choices in CASES.items():
        valid = {name: values[0] for name, values in choices.items()}
        checks.append(f"EXPECT(0, {call.format(**valid)})")
        for name, (_, *refused) in choices.items():
            checks += [f"EXPECT(-1, {call.format(**valid | {name: each})})" for each in refused]
    size = "xa_nn_conv2d_std_getsize(4, 4, 2, 4, 2, 2, 1, 0, 2, 0, 1, 1, 1, -4, -5, 1, 1, 0)"
    checks[1:1] = [f"EXPECT(1, scratch[0] && scratch[{size} - 1] && !scratch[{size}])"]
    checks += [f"EXPECT(1, ({each}))" for each in QUIRKS]
    headers = SOURCES.headers_for(re.findall(r"xa_nn_\w+", "".join(checks)))
    (tmp_path / "standins").mkdir()
    for path, text in headers.items():
        (tmp_path / path).write_text(text)
    includes = "\n".join(f'#include "{path}"' for path in headers)
    (tmp_path / "main.c").write_text(PROGRAM.format(includes=includes, checks="\n".join(checks)))
    assert build_and_run(tmp_path / "main.c", sanitized=True) == 0


def test_every_definition_resolves_and_lines_fit_100_columns():
    for text in SOURCES.files.values():
        assert max(map(len, text.splitlines())) <= 100
        names = re.findall(r"^static int (\w+)\(", text, re.MULTILINE)
        assert all(SOURCES.headers_for([re.sub(r"_[TR](?![a-z])", "_i8", name)]) for name in names)
