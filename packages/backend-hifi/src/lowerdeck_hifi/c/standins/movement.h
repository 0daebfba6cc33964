/* Stand-ins for nnlib's data movement. Elements are copied as bytes, as they may be floats. */

static int ld_transpose_T(T *out, const int *out_shape, const T *in, const int *shape,
                          const int *order, int out_rank, int rank)
{
    LD_REQUIRE(ld_within(rank, 1, 5) && out_rank == rank && LD_IS_VALID(order));
    const int count = ld_count(shape, rank);
    LD_REQUIRE(count && ld_count(out_shape, rank) == count && LD_ARE_APART(out, count, in, count));
    for (int axis = 0; axis < rank; axis++) {
        LD_REQUIRE(ld_within(order[axis], 0, rank - 1) && out_shape[axis] == shape[order[axis]]);
    }
    for (int i = 0; i < count; i++) {
        const T *source = in;
        for (int axis = rank - 1, rest = i; axis >= 0; rest /= out_shape[axis--]) {
            const int stride = ld_count(shape + order[axis] + 1, rank - 1 - order[axis]);
            source += rest % out_shape[axis] * stride;
        }
        memcpy(out + i, source, sizeof(T));
    }
    return 0;
}

static int ld_broadcast_T(T *out, const int *out_shape, const T *in, const int *shape, int rank)
{
    LD_REQUIRE(ld_within(rank, 1, 8) && ld_count(shape, rank) && ld_count(out_shape, rank));
    LD_REQUIRE(LD_ARE_APART(out, ld_count(out_shape, rank), in, ld_count(shape, rank)));
    for (int axis = 0; axis < rank; axis++) {
        LD_REQUIRE(shape[axis] == 1 || shape[axis] == out_shape[axis]);
    }
    for (int i = 0, count = ld_count(out_shape, rank); i < count; i++) {
        memcpy(out + i, in + ld_broadcast_index(i, out_shape, shape, rank), sizeof(T));
    }
    return 0;
}

/* `padding` has a (before, after) pair for each axis. */
static int ld_pad_T(T *out, const int *out_shape, const T *in, const int *shape, const int *padding,
                    const int *padding_shape, int out_rank, int rank, int padding_rank, int value)
{
    LD_REQUIRE(ld_within(rank, 1, 4) && out_rank == rank && ld_within(value, -128, 127));
    LD_REQUIRE(ld_within(padding_rank, 1, 4) && ld_count(padding_shape, padding_rank) == 2 * rank);
    const int count = ld_count(shape, rank), out_count = ld_count(out_shape, rank);
    LD_REQUIRE(count && out_count && LD_ARE_APART(out, out_count, in, count) && padding);
    for (int axis = 0; axis < rank; axis++) {
        const int before = padding[2 * axis], after = padding[2 * axis + 1];
        LD_REQUIRE(before >= 0 && after >= 0 && out_shape[axis] == before + shape[axis] + after);
    }
    const T filler = (T)value;
    for (int i = 0; i < out_count; i++) {
        int is_inside = 1;
        for (int axis = rank - 1, rest = i; axis >= 0; rest /= out_shape[axis--]) {
            is_inside &= ld_within(rest % out_shape[axis] - padding[2 * axis], 0, shape[axis] - 1);
        }
        memcpy(out + i, is_inside ? in++ : &filler, sizeof(T));
    }
    return 0;
}

typedef struct {
    int start, stop, step, size;
} ld_span;

/* Slices five axes, of which the first must have size 1. Lowerdeck never steps backwards. */
static int ld_slice_T(T *out, const T *in, const ld_span *spans)
{
    int sizes[5], count = 1, in_count = 1;
    for (int axis = 0; axis < 5; axis++) {
        const ld_span span = spans[axis];
        LD_REQUIRE(span.step > 0 && ld_within(span.start, 0, span.stop - 1));
        LD_REQUIRE(span.stop <= span.size && (axis > 0 || span.step == 1));
        count *= sizes[axis] = (span.stop - span.start + span.step - 1) / span.step;
        in_count *= span.size;
    }
    LD_REQUIRE(LD_ARE_APART(out, count, in, in_count));
    for (int i = 0; i < count; i++) {
        const T *source = in;
        for (int axis = 4, rest = i, stride = 1; axis >= 0; rest /= sizes[axis--]) {
            source += (spans[axis].start + rest % sizes[axis] * spans[axis].step) * stride;
            stride *= spans[axis].size;
        }
        memcpy(out + i, source, sizeof(T));
    }
    return 0;
}

static int xa_nn_concat_8_8(
    int8_t *out, const int *out_shape, const int8_t **parts, const int *const *shapes, int out_rank,
    int part_count, int rank, int axis)
{
    LD_REQUIRE(ld_within(rank, 1, 6) && out_rank == rank && ld_within(axis, 0, rank - 1));
    LD_REQUIRE(ld_within(part_count, 1, 10) && parts && shapes && ld_count(out_shape, rank));
    const int rows = ld_count(out_shape, axis), row_bytes = ld_count(out_shape, rank) / rows;
    int start = 0;
    for (int part = 0; part < part_count; part++) {
        const int bytes = ld_count(shapes[part], rank) / rows;
        LD_REQUIRE(bytes && start + bytes <= row_bytes);
        LD_REQUIRE(LD_ARE_APART(out, rows * row_bytes, parts[part], rows * bytes));
        for (int other = 0; other < rank; other++) {
            LD_REQUIRE(other == axis || shapes[part][other] == out_shape[other]);
        }
        for (int row = 0; row < rows; row++) {
            memcpy(out + row * row_bytes + start, parts[part] + row * bytes, (size_t)bytes);
        }
        start += bytes;
    }
    LD_REQUIRE(start == row_bytes);
    return 0;
}

static int xa_nn_memmove_8_8(void *out, const void *in, int bytes)
{
    LD_REQUIRE(out && in && bytes > 0);
    memmove(out, in, (size_t)bytes);
    return 0;
}

static int xa_nn_transpose_8_8(
    int8_t *out, const int *out_shape, const int8_t *in, const int *shape, const int *order,
    int out_rank, int rank)
{
    return ld_transpose_i8(out, out_shape, in, shape, order, out_rank, rank);
}

static int xa_nn_broadcast_8_8(
    int8_t *out, const int *out_shape, const int8_t *in, const int *shape, int rank)
{
    return ld_broadcast_i8(out, out_shape, in, shape, rank);
}

static int xa_nn_pad_8_8(
    int8_t *out, const int *out_shape, const int8_t *in, const int *shape, const int *padding,
    const int *padding_shape, int out_rank, int rank, int padding_rank, int value)
{
    return ld_pad_i8(
        out, out_shape, in, shape, padding, padding_shape, out_rank, rank, padding_rank, value);
}

static int xa_nn_strided_slice_int8(
    int8_t *out, const int8_t *in, int start0, int stop0, int start1, int stop1, int start2,
    int stop2, int start3, int stop3, int start4, int stop4, int step0, int step1, int step2,
    int step3, int step4, int size1, int size2, int size3, int size4)
{
    const ld_span spans[] = {
        {start0, stop0, step0, 1}, {start1, stop1, step1, size1}, {start2, stop2, step2, size2},
        {start3, stop3, step3, size3}, {start4, stop4, step4, size4}};
    return ld_slice_i8(out, in, spans);
}

static int xa_nn_transpose_16_16(
    int16_t *out, const int *out_shape, const int16_t *in, const int *shape, const int *order,
    int out_rank, int rank)
{
    return ld_transpose_i16(out, out_shape, in, shape, order, out_rank, rank);
}

static int xa_nn_pad_16_16(
    int16_t *out, const int *out_shape, const int16_t *in, const int *shape, const int *padding,
    const int *padding_shape, int out_rank, int rank, int padding_rank, int value)
{
    return ld_pad_i16(
        out, out_shape, in, shape, padding, padding_shape, out_rank, rank, padding_rank, value);
}

static int xa_nn_strided_slice_int16(
    int16_t *out, const int16_t *in, int start0, int stop0, int start1, int stop1, int start2,
    int stop2, int start3, int stop3, int start4, int stop4, int step0, int step1, int step2,
    int step3, int step4, int size1, int size2, int size3, int size4)
{
    const ld_span spans[] = {
        {start0, stop0, step0, 1}, {start1, stop1, step1, size1}, {start2, stop2, step2, size2},
        {start3, stop3, step3, size3}, {start4, stop4, step4, size4}};
    return ld_slice_i16(out, in, spans);
}

static int xa_nn_transpose_32_32(
    int *out, const int *out_shape, const int *in, const int *shape, const int *order, int out_rank,
    int rank)
{
    LD_REQUIRE(ld_transpose_i32(out, out_shape, in, shape, order, out_rank, rank) == 0);
    /* HiFi 5 gathers a row of the result four words at a time, and then loads three for any
     * remainder, past the input's end. This reads as far, so that a sanitizer sees a missing
     * margin. */
    int last = rank - 1;
    while (last > 0 && out_shape[last] == 1) last--;
    const int axis = order[last], left = shape[axis] % 4;
    const int strides = axis != rank - 1 && left ? 3 - left : 0;
    const volatile char *end = (const volatile char *)(in + ld_count(shape, rank));
    const int bytes = 4 * strides * ld_count(shape + axis + 1, rank - 1 - axis);
    for (int i = 0; i < bytes; i++) (void)end[i];
    return 0;
}

static int xa_nn_broadcast_32_32(
    int *out, const int *out_shape, const int *in, const int *shape, int rank)
{
    return ld_broadcast_i32(out, out_shape, in, shape, rank);
}

static int xa_nn_pad_32_32(
    int *out, const int *out_shape, const int *in, const int *shape, const int *padding,
    const int *padding_shape, int out_rank, int rank, int padding_rank, int value)
{
    return ld_pad_i32(
        out, out_shape, in, shape, padding, padding_shape, out_rank, rank, padding_rank, value);
}

static int xa_nn_strided_slice_int32(
    int *out, const int *in, int start0, int stop0, int start1, int stop1, int start2, int stop2,
    int start3, int stop3, int start4, int stop4, int step0, int step1, int step2, int step3,
    int step4, int size1, int size2, int size3, int size4)
{
    const ld_span spans[] = {
        {start0, stop0, step0, 1}, {start1, stop1, step1, size1}, {start2, stop2, step2, size2},
        {start3, stop3, step3, size3}, {start4, stop4, step4, size4}};
    return ld_slice_i32(out, in, spans);
}
