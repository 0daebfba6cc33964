/* Stand-ins for nnlib's elementwise kernels of two quantized tensors. Offsets are the negated zero
 * points of the inputs. */

/* An operand of a sum: its shape, and the conversion to the scale at which both are added. */
typedef struct {
    const int *shape;
    int offset, shift, multiplier;
} ld_term;

static int ld_is_term_T(ld_term term)
{
    return ld_within(-term.offset, T_MIN, T_MAX) && ld_within(term.shift, -31, 0) &&
           term.multiplier >= 0;
}

static int ld_is_result_T(int zero, int low, int high)
{
    return ld_within(zero, T_MIN, T_MAX) && T_MIN <= low && low < high && high <= T_MAX;
}

static int ld_term_value(int x, ld_term term, int left_shift)
{
    return (int)ld_scale(ld_shift_up(x + term.offset, left_shift), term.multiplier, term.shift);
}

static int ld_scaled_sum_T(T *out, const int *shape, int zero, int shift, int multiplier, int low,
                           int high, const T *a, ld_term a_term, const T *b, ld_term b_term,
                           int left_shift, int sign)
{
    const int *a_shape = a_term.shape, *b_shape = b_term.shape;
    LD_REQUIRE_BROADCAST();
    LD_REQUIRE(ld_is_term_T(a_term) && ld_is_term_T(b_term) && ld_within(left_shift, 0, 31));
    LD_REQUIRE(ld_is_result_T(zero, low, high) && multiplier >= 0 && ld_within(shift, -31, 0));
    for (int i = 0, count = ld_count(shape, 4); i < count; i++) {
        const int x = a[ld_broadcast_index(i, shape, a_shape, 4)];
        const int y = b[ld_broadcast_index(i, shape, b_shape, 4)];
        const int sum =
            ld_term_value(x, a_term, left_shift) + sign * ld_term_value(y, b_term, left_shift);
        out[i] = (T)ld_clamp(ld_scale(sum, multiplier, shift) + zero, low, high);
    }
    return 0;
}

static int ld_scaled_product_T(T *out, const int *shape, int zero, int shift, int multiplier,
                               int low, int high, const T *a, const int *a_shape, int a_offset,
                               const T *b, const int *b_shape, int b_offset)
{
    LD_REQUIRE_BROADCAST();
    LD_REQUIRE(ld_within(-a_offset, T_MIN, T_MAX) && ld_within(-b_offset, T_MIN, T_MAX));
    LD_REQUIRE(ld_is_result_T(zero, low, high) && multiplier >= 0 && ld_within(shift, -31, 31));
    for (int i = 0, count = ld_count(shape, 4); i < count; i++) {
        const int x = a[ld_broadcast_index(i, shape, a_shape, 4)] + a_offset;
        const int y = b[ld_broadcast_index(i, shape, b_shape, 4)] + b_offset;
        out[i] = (T)ld_clamp(ld_scale(x * y, multiplier, shift) + zero, low, high);
    }
    return 0;
}

static int xa_nn_elm_mul_broadcast_4D_asym8sxasym8s_asym8s(
    int8_t *out, const int *shape, int zero, int shift, int multiplier, int low, int high,
    const int8_t *a, const int *a_shape, int a_offset, const int8_t *b, const int *b_shape,
    int b_offset)
{
    return ld_scaled_product_i8(
        out, shape, zero, shift, multiplier, low, high, a, a_shape, a_offset, b, b_shape, b_offset);
}

static int xa_nn_elm_mul_broadcast_4D_sym16sxsym16s_sym16s(
    int16_t *out, const int *shape, int shift, int multiplier, int low, int high, const int16_t *a,
    const int *a_shape, const int16_t *b, const int *b_shape)
{
    return ld_scaled_product_i16(
        out, shape, 0, shift, multiplier, low, high, a, a_shape, 0, b, b_shape, 0);
}

/* Unlike the other broadcasting kernels, min and max take strides, which are 0 on repeated axes. */
static int ld_strided_extreme(int8_t *out, const int *shape, const int8_t *a, const int *a_strides,
                              const int8_t *b, const int *b_strides, int is_maximum)
{
    LD_REQUIRE(out && a && b && LD_IS_VALID(a_strides) && LD_IS_VALID(b_strides));
    LD_REQUIRE(ld_count(shape, 4));
    for (int i = 0, count = ld_count(shape, 4); i < count; i++) {
        const int8_t *x = a, *y = b;
        for (int axis = 3, rest = i; axis >= 0; rest /= shape[axis--]) {
            x += rest % shape[axis] * a_strides[axis];
            y += rest % shape[axis] * b_strides[axis];
        }
        out[i] = (*x > *y) == is_maximum ? *x : *y;
    }
    return 0;
}

static int xa_nn_elm_min_4D_Bcast_8x8_8(
    int8_t *out, const int *shape, const int8_t *a, const int *a_strides, const int8_t *b,
    const int *b_strides)
{
    return ld_strided_extreme(out, shape, a, a_strides, b, b_strides, 0);
}

static int xa_nn_elm_max_4D_Bcast_8x8_8(
    int8_t *out, const int *shape, const int8_t *a, const int *a_strides, const int8_t *b,
    const int *b_strides)
{
    return ld_strided_extreme(out, shape, a, a_strides, b, b_strides, 1);
}

static int xa_nn_elm_add_broadcast_4D_asym8sxasym8s_asym8s(
    int8_t *out, const int *shape, int zero, int shift, int multiplier, int low, int high,
    const int8_t *a, const int *a_shape, int a_offset, int a_shift, int a_multiplier,
    const int8_t *b, const int *b_shape, int b_offset, int b_shift, int b_multiplier,
    int left_shift)
{
    const ld_term a_term = {a_shape, a_offset, a_shift, a_multiplier};
    const ld_term b_term = {b_shape, b_offset, b_shift, b_multiplier};
    return ld_scaled_sum_i8(
        out, shape, zero, shift, multiplier, low, high, a, a_term, b, b_term, left_shift, 1);
}

static int xa_nn_elm_sub_broadcast_4D_asym8sxasym8s_asym8s(
    int8_t *out, const int *shape, int zero, int shift, int multiplier, int low, int high,
    const int8_t *a, const int *a_shape, int a_offset, int a_shift, int a_multiplier,
    const int8_t *b, const int *b_shape, int b_offset, int b_shift, int b_multiplier,
    int left_shift)
{
    const ld_term a_term = {a_shape, a_offset, a_shift, a_multiplier};
    const ld_term b_term = {b_shape, b_offset, b_shift, b_multiplier};
    return ld_scaled_sum_i8(
        out, shape, zero, shift, multiplier, low, high, a, a_term, b, b_term, left_shift, -1);
}

static int xa_nn_elm_add_broadcast_4D_asym16sxasym16s_asym16s(
    int16_t *out, const int *shape, int zero, int shift, int multiplier, int low, int high,
    const int16_t *a, const int *a_shape, int a_offset, int a_shift, int a_multiplier,
    const int16_t *b, const int *b_shape, int b_offset, int b_shift, int b_multiplier,
    int left_shift)
{
    const ld_term a_term = {a_shape, a_offset, a_shift, a_multiplier};
    const ld_term b_term = {b_shape, b_offset, b_shift, b_multiplier};
    return ld_scaled_sum_i16(
        out, shape, zero, shift, multiplier, low, high, a, a_term, b, b_term, left_shift, 1);
}

static int xa_nn_elm_sub_broadcast_4D_asym16sxasym16s_asym16s(
    int16_t *out, const int *shape, int zero, int shift, int multiplier, int low, int high,
    const int16_t *a, const int *a_shape, int a_offset, int a_shift, int a_multiplier,
    const int16_t *b, const int *b_shape, int b_offset, int b_shift, int b_multiplier,
    int left_shift)
{
    const ld_term a_term = {a_shape, a_offset, a_shift, a_multiplier};
    const ld_term b_term = {b_shape, b_offset, b_shift, b_multiplier};
    return ld_scaled_sum_i16(
        out, shape, zero, shift, multiplier, low, high, a, a_term, b, b_term, left_shift, -1);
}
