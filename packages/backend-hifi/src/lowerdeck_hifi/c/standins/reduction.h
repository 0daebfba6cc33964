/* Stand-ins for nnlib's reductions of quantized tensors. Reduced axes stay, with size 1. */

/* Returns the bytes of scratch, or -1 if nnlib refuses the axes. HiFi 4 reduces none over 1024. */
static int ld_reduction_scratch(const int *shape, int rank, const int *axes, int axis_count)
{
    int longest = 1;
    LD_REQUIRE(ld_within(rank, 1, 4) && ld_count(shape, rank));
    LD_REQUIRE(ld_within(axis_count, 1, rank) && LD_IS_VALID(axes));
    for (int i = 0; i < axis_count; i++) {
        LD_REQUIRE(ld_within(axes[i], 0, rank - 1) && shape[axes[i]] <= 1024);
        longest = ld_larger(longest, shape[axes[i]]);
    }
    return 32 + 4 * (ld_count(shape, rank) / longest);
}

static int xa_nn_reduce_getsize_nhwc(
    int precision, const int *shape, int rank, const int *axes, int axis_count, int is_mean)
{
    LD_REQUIRE((precision == -4 || precision == -7) && ld_within(is_mean, 0, 1));
    return ld_reduction_scratch(shape, rank, axes, axis_count);
}

/* Leaves the sums or the maxima in the scratch, as ints. */
static int ld_reduce_T(const T *out, const int *out_shape, const T *in, const int *shape,
                       const int *axes, int out_rank, int rank, int axis_count, int is_sum,
                       void *scratch)
{
    LD_REQUIRE(ld_fill_scratch(scratch, ld_reduction_scratch(shape, rank, axes, axis_count)));
    LD_REQUIRE(out_rank == rank && ld_count(out_shape, rank));
    for (int axis = 0; axis < rank; axis++) {
        int expected = shape[axis];
        for (int i = 0; i < axis_count; i++) expected = axes[i] == axis ? 1 : expected;
        LD_REQUIRE(out_shape[axis] == expected);
    }
    const int count = ld_count(shape, rank), out_count = ld_count(out_shape, rank);
    int *results = scratch;
    LD_REQUIRE(LD_ARE_APART(out, out_count, in, count));
    for (int i = 0; i < out_count; i++) results[i] = is_sum ? 0 : T_MIN;
    for (int i = 0; i < count; i++) {
        int *result = results + ld_broadcast_index(i, shape, out_shape, rank);
        *result = is_sum ? *result + in[i] : ld_larger(*result, in[i]);
    }
    return 0;
}

static int ld_reduce_max_T(T *out, const int *out_shape, const T *in, const int *shape,
                           const int *axes, int out_rank, int rank, int axis_count, void *scratch)
{
    if (ld_reduce_T(out, out_shape, in, shape, axes, out_rank, rank, axis_count, 0, scratch))
        return -1;
    for (int i = 0; i < ld_count(out_shape, rank); i++) out[i] = (T)((const int *)scratch)[i];
    return 0;
}

/* Despite its name, nnlib's mean only sums and scales: the scale must divide by the count. */
static int ld_reduce_mean_T(T *out, const int *out_shape, const T *in, const int *shape,
                            const int *axes, int out_rank, int rank, int axis_count, int in_zero,
                            int multiplier, int shift, int out_zero, void *scratch)
{
    LD_REQUIRE(ld_within(in_zero, T_MIN, T_MAX) && ld_within(out_zero, T_MIN, T_MAX));
    LD_REQUIRE(ld_is_scale(multiplier, shift));
    if (ld_reduce_T(out, out_shape, in, shape, axes, out_rank, rank, axis_count, 1, scratch))
        return -1;
    const int out_count = ld_count(out_shape, rank), terms = ld_count(shape, rank) / out_count;
    /* nnlib treats a scale of 1 as a copy and ignores the zero points, which makes a sum wrong. */
    const int is_shortcut = in_zero == out_zero && multiplier == 1 << 30 && shift == 1;
    for (int i = 0; i < out_count; i++) {
        const int sum = ((const int *)scratch)[i];
        const long long scaled = ld_scale(sum - terms * in_zero, multiplier, shift) + out_zero;
        out[i] = (T)ld_clamp(is_shortcut ? sum : scaled, T_MIN, T_MAX);
    }
    return 0;
}

static int xa_nn_reduce_max_4D_asym8s_asym8s(
    int8_t *out, const int *out_shape, const int8_t *in, const int *shape, const int *axes,
    int out_rank, int rank, int axis_count, void *scratch)
{
    return ld_reduce_max_i8(out, out_shape, in, shape, axes, out_rank, rank, axis_count, scratch);
}

static int xa_nn_reduce_mean_4D_asym8s_asym8s(
    int8_t *out, const int *out_shape, const int8_t *in, const int *shape, const int *axes,
    int out_rank, int rank, int axis_count, int in_zero, int multiplier, int shift, int out_zero,
    void *scratch)
{
    return ld_reduce_mean_i8(
        out, out_shape, in, shape, axes, out_rank, rank, axis_count, in_zero, multiplier, shift,
        out_zero, scratch);
}

static int xa_nn_reduce_max_4D_asym16s_asym16s(
    int16_t *out, const int *out_shape, const int16_t *in, const int *shape, const int *axes,
    int out_rank, int rank, int axis_count, void *scratch)
{
    return ld_reduce_max_i16(out, out_shape, in, shape, axes, out_rank, rank, axis_count, scratch);
}

static int xa_nn_reduce_mean_4D_asym16s_asym16s(
    int16_t *out, const int *out_shape, const int16_t *in, const int *shape, const int *axes,
    int out_rank, int rank, int axis_count, int in_zero, int multiplier, int shift, int out_zero,
    void *scratch)
{
    return ld_reduce_mean_i16(
        out, out_shape, in, shape, axes, out_rank, rank, axis_count, in_zero, multiplier, shift,
        out_zero, scratch);
}
