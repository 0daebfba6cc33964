/* Stand-ins for nnlib's elementwise kernels of two floats, and for its select and logic. */

static float ld_apply_operator(char symbol, float a, float b)
{
    switch (symbol) {
    case '+': return a + b;
    case '-': return a - b;
    case '*': return a * b;
    default: return a / b;
    }
}

static int ld_flat_binary(float *out, const float *a, const float *b, int count, char symbol)
{
    LD_REQUIRE(count > 0 && LD_MAY_WRITE(out, count, a, count));
    LD_REQUIRE(LD_MAY_WRITE(out, count, b, count));
    for (int i = 0; i < count; i++) out[i] = ld_apply_operator(symbol, a[i], b[i]);
    return 0;
}

static int ld_broadcast_binary(float *out, const int *shape, const float *a, const int *a_shape,
                               const float *b, const int *b_shape, char symbol)
{
    LD_REQUIRE_BROADCAST();
    for (int i = 0, count = ld_count(shape, 4); i < count; i++) {
        out[i] = ld_apply_operator(symbol, a[ld_broadcast_index(i, shape, a_shape, 4)],
                                   b[ld_broadcast_index(i, shape, b_shape, 4)]);
    }
    return 0;
}

/* As on HiFi 4, == compares bits, and <= and >= subtract, which is wrong for two infinities. */
static int xa_nn_elm_compare_broadcast_4D_f32xf32_f32(
    int8_t *out, const int *shape, const float *a, const int *a_shape, const float *b,
    const int *b_shape, int kind)
{
    LD_REQUIRE_BROADCAST();
    LD_REQUIRE(ld_within(kind, 0, 5));
    for (int i = 0, count = ld_count(shape, 4); i < count; i++) {
        const float x = a[ld_broadcast_index(i, shape, a_shape, 4)];
        const float y = b[ld_broadcast_index(i, shape, b_shape, 4)];
        const int is_same = memcmp(&x, &y, sizeof x) == 0;
        const int8_t by_kind[] = {x - y >= 0, x > y, x - y <= 0, x < y, is_same, !is_same};
        out[i] = by_kind[kind];
    }
    return 0;
}

/* The condition does not broadcast, and each of its bytes is exactly 0 or 1. */
static int xa_nn_elm_select_broadcast_4D_32x32_32(
    int *out, const int *shape, const int *a, const int *a_shape, const int *b, const int *b_shape,
    const uint8_t *condition, const int *condition_shape)
{
    LD_REQUIRE_BROADCAST();
    LD_REQUIRE(condition && ld_count(condition_shape, 4));
    LD_REQUIRE(memcmp(condition_shape, shape, 4 * sizeof *shape) == 0);
    for (int i = 0, count = ld_count(shape, 4); i < count; i++) {
        LD_REQUIRE(condition[i] <= 1);
        const int *chosen = condition[i] ? a + ld_broadcast_index(i, shape, a_shape, 4)
                                         : b + ld_broadcast_index(i, shape, b_shape, 4);
        memmove(out + i, chosen, sizeof *out); /* These may be floats. */
    }
    return 0;
}

static int xa_nn_elm_add_f32xf32_f32(float *out, const float *a, const float *b, int count)
{
    return ld_flat_binary(out, a, b, count, '+');
}

static int xa_nn_elm_add_broadcast_4D_f32xf32_f32(
    float *out, const int *shape, const float *a, const int *a_shape, const float *b,
    const int *b_shape)
{
    return ld_broadcast_binary(out, shape, a, a_shape, b, b_shape, '+');
}

static int xa_nn_elm_sub_f32xf32_f32(float *out, const float *a, const float *b, int count)
{
    return ld_flat_binary(out, a, b, count, '-');
}

static int xa_nn_elm_sub_broadcast_4D_f32xf32_f32(
    float *out, const int *shape, const float *a, const int *a_shape, const float *b,
    const int *b_shape)
{
    return ld_broadcast_binary(out, shape, a, a_shape, b, b_shape, '-');
}

static int xa_nn_elm_mul_f32xf32_f32(float *out, const float *a, const float *b, int count)
{
    return ld_flat_binary(out, a, b, count, '*');
}

static int xa_nn_elm_mul_broadcast_4D_f32xf32_f32(
    float *out, const int *shape, const float *a, const int *a_shape, const float *b,
    const int *b_shape)
{
    return ld_broadcast_binary(out, shape, a, a_shape, b, b_shape, '*');
}

static int xa_nn_elm_div_f32xf32_f32(float *out, const float *a, const float *b, int count)
{
    return ld_flat_binary(out, a, b, count, '/');
}

static int xa_nn_elm_div_broadcast_4D_f32xf32_f32(
    float *out, const int *shape, const float *a, const int *a_shape, const float *b,
    const int *b_shape)
{
    return ld_broadcast_binary(out, shape, a, a_shape, b, b_shape, '/');
}

static int xa_nn_elm_logicaland_boolxbool_bool(
    int8_t *out, const int8_t *a, const int8_t *b, int count)
{
    LD_REQUIRE(count > 0 && LD_ARE_APART(out, count, a, count));
    LD_REQUIRE(LD_ARE_APART(out, count, b, count));
    for (int i = 0; i < count; i++) out[i] = a[i] && b[i];
    return 0;
}

static int xa_nn_elm_logicalor_boolxbool_bool(
    int8_t *out, const int8_t *a, const int8_t *b, int count)
{
    LD_REQUIRE(count > 0 && LD_ARE_APART(out, count, a, count));
    LD_REQUIRE(LD_ARE_APART(out, count, b, count));
    for (int i = 0; i < count; i++) out[i] = a[i] || b[i];
    return 0;
}

static int xa_nn_elm_logicalnot_bool_bool(int8_t *out, const int8_t *in, int count)
{
    LD_REQUIRE(count > 0 && LD_ARE_APART(out, count, in, count));
    for (int i = 0; i < count; i++) out[i] = !in[i];
    return 0;
}
