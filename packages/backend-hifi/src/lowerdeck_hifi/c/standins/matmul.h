/* Stand-ins for nnlib's matrix products. */

/* The weight is [channels, depth], and the input [rows, depth]. Steps count elements. */
typedef struct {
    int channels, depth, weight_step, rows, in_step, out_row_step, out_channel_step;
} ld_matrices;

static int ld_matmul_T_R(T *out, const R *weight, const T *in, const ACCUM *bias, ld_matrices m,
                         const ld_scaling *q)
{
    const int last = (m.rows - 1) * m.out_row_step + (m.channels - 1) * m.out_channel_step;
    LD_REQUIRE(m.channels > 0 && m.depth > 0 && m.rows > 0 && m.weight_step >= m.depth);
    LD_REQUIRE(m.in_step > 0 && m.out_row_step > 0 && m.out_channel_step > 0);
    LD_REQUIRE(LD_ARE_APART(out, last + 1, weight, (m.channels - 1) * m.weight_step + m.depth));
    LD_REQUIRE(LD_ARE_APART(out, last + 1, in, (m.rows - 1) * m.in_step + m.depth));
    LD_REQUIRE((bias == NULL || LD_IS_VALID(bias)) && ld_is_scaling_T(q, m.channels));
    for (int row = 0; row < m.rows; row++) {
        for (int channel = 0; channel < m.channels; channel++) {
            const R *filter = weight + channel * m.weight_step;
            ACCUM sum = ld_dot_T_R(in + row * m.in_step, filter, m.depth, q);
            if (bias) sum += bias[channel];
            out[row * m.out_row_step + channel * m.out_channel_step] = ld_finish_T(sum, q, channel);
        }
    }
    return 0;
}

static int xa_nn_matmul_f32xf32_f32(
    float *out, const float *weight, const float *in, const float *bias, int channels, int depth,
    int weight_step, int rows, int in_step, int out_row_step, int out_channel_step)
{
    const ld_matrices m = {
        channels, depth, weight_step, rows, in_step, out_row_step, out_channel_step};
    return ld_matmul_f32_f32(out, weight, in, bias, m, NULL);
}

static int xa_nn_fully_connected_f32(
    float *out, const float *weight, const float *in, const float *bias, int depth, int channels)
{
    const ld_matrices m = {channels, depth, depth, 1, depth, channels, 1};
    LD_REQUIRE(bias != NULL);
    return ld_matmul_f32_f32(out, weight, in, bias, m, NULL);
}

static int xa_nn_fully_connected_asym8uxasym8u_asym8u(
    uint8_t *out, const uint8_t *weight, const uint8_t *in, const int *bias, int depth,
    int channels, int in_offset, int weight_offset, int multiplier, int shift, int out_zero)
{
    const ld_matrices m = {channels, depth, depth, 1, depth, channels, 1};
    const ld_scaling q = {in_offset, weight_offset, &multiplier, &shift, 0, out_zero, 0, 255};
    LD_REQUIRE(bias != NULL);
    return ld_matmul_u8_u8(out, weight, in, bias, m, &q);
}

static int xa_nn_matmul_asym8sxasym8s_asym8s(
    int8_t *out, const int8_t *weight, const int8_t *in, const int *bias, int channels, int depth,
    int weight_step, int rows, int in_step, int out_row_step, int out_channel_step,
    int weight_offset, int in_offset, int multiplier, int shift, int out_zero)
{
    const ld_matrices m = {
        channels, depth, weight_step, rows, in_step, out_row_step, out_channel_step};
    const ld_scaling q = {in_offset, weight_offset, &multiplier, &shift, 0, out_zero, -128, 127};
    return ld_matmul_i8_i8(out, weight, in, bias, m, &q);
}

static int xa_nn_matmul_asym8uxasym8u_asym8u(
    uint8_t *out, const uint8_t *weight, const uint8_t *in, const int *bias, int channels,
    int depth, int weight_step, int rows, int in_step, int out_row_step, int out_channel_step,
    int weight_offset, int in_offset, int multiplier, int shift, int out_zero)
{
    const ld_matrices m = {
        channels, depth, weight_step, rows, in_step, out_row_step, out_channel_step};
    const ld_scaling q = {in_offset, weight_offset, &multiplier, &shift, 0, out_zero, 0, 255};
    return ld_matmul_u8_u8(out, weight, in, bias, m, &q);
}

static int xa_nn_matmul_v2_per_chan_sym8sxasym8s_asym8s(
    int8_t *out, const int8_t *weight, const int8_t *in, const int *bias, int channels, int depth,
    int weight_step, int rows, int in_step, int out_row_step, int out_channel_step, int in_offset,
    const int *multipliers, const int *shifts, int out_zero, int low, int high, void *dma)
{
    const ld_matrices m = {
        channels, depth, weight_step, rows, in_step, out_row_step, out_channel_step};
    const ld_scaling q = {in_offset, 0, multipliers, shifts, 1, out_zero, low, high};
    LD_REQUIRE(dma == NULL);
    return ld_matmul_i8_i8(out, weight, in, bias, m, &q);
}

static int xa_nn_conv2d_pointwise_v2_per_chan_sym8sxsym16s(
    int16_t *out, int8_t *weight, int16_t *in, long long *bias, int height, int width, int depth,
    int channels, int in_offset, int *multipliers, int *shifts, int out_zero, int out_format,
    int low, int high, void *dma)
{
    const ld_matrices m = {channels, depth, depth, height * width, depth, channels, 1};
    const ld_scaling q = {in_offset, 0, multipliers, shifts, 1, out_zero, low, high};
    LD_REQUIRE(height > 0 && width > 0 && bias != NULL && out_format == 0 && dma == NULL);
    return ld_matmul_i16_i8(out, weight, in, bias, m, &q);
}

/* Returns room to transpose both operands, which is the most that the kernel could need. */
static int xa_nn_batch_matmul_getsize(
    const int *weight_shape, const int *in_shape, int transposes_weight, int transposes_in,
    int weight_precision, int in_precision)
{
    LD_REQUIRE(ld_within(transposes_weight, 0, 1) && ld_within(transposes_in, 0, 1));
    return 64 + ld_count(weight_shape, 5) * ld_precision_bytes(weight_precision) +
           ld_count(in_shape, 5) * ld_precision_bytes(in_precision);
}

/* Takes only one pair of matrices, of which only the weight may be transposed: all that Lowerdeck
 * passes. A transposed weight is [depth, channels], and HiFi 5 reads up to 16 bytes past it. */
static int ld_batch_matmul_T_R(
    T *out, const int *out_shape, const R *weight, const int *weight_shape, const T *in,
    const int *in_shape, int transposes_weight, int transposes_in, const ld_scaling *q,
    void *scratch)
{
    const int precision = sizeof(T) == 1 ? -4 : -8;
    LD_REQUIRE(ld_count(out_shape, 3) * ld_count(weight_shape, 3) * ld_count(in_shape, 3) == 1);
    LD_REQUIRE(ld_within(transposes_weight, 0, 1) && !transposes_in);
    const int channels = weight_shape[3 + transposes_weight], rows = in_shape[3];
    const int depth = weight_shape[4 - transposes_weight];
    const ld_matrices m = {channels, depth, depth, rows, depth, channels, 1};
    LD_REQUIRE(in_shape[4] == depth && out_shape[3] == rows && out_shape[4] == channels);
    LD_REQUIRE(LD_ARE_APART(out, rows * channels, weight, channels * depth));
    LD_REQUIRE(ld_fill_scratch(scratch, xa_nn_batch_matmul_getsize(
        weight_shape, in_shape, transposes_weight, 0, precision, precision)));
    if (transposes_weight) {
        R *const moved = scratch;
        (void)((const volatile char *)(weight + channels * depth))[15];
        for (int i = 0; i < channels * depth; i++) {
            moved[i] = weight[i % depth * channels + i / depth];
        }
        weight = moved;
    }
    return ld_matmul_T_R(out, weight, in, NULL, m, q);
}

static int xa_nn_batch_matmul_asym8sxasym8s_asym8s(
    int8_t *out, const int *out_shape, const int8_t *weight, const int *weight_shape,
    const int8_t *in, const int *in_shape, int transposes_weight, int transposes_in,
    int weight_offset, int in_offset, int multiplier, int shift, int out_zero, void *scratch)
{
    const ld_scaling q = {in_offset, weight_offset, &multiplier, &shift, 0, out_zero, -128, 127};
    return ld_batch_matmul_i8_i8(out, out_shape, weight, weight_shape, in, in_shape,
                                 transposes_weight, transposes_in, &q, scratch);
}

static int xa_nn_batch_matmul_sym16sxsym16s_sym16s(
    int16_t *out, const int *out_shape, const int16_t *weight, const int *weight_shape,
    const int16_t *in, const int *in_shape, int transposes_weight, int transposes_in,
    int weight_offset, int in_offset, int multiplier, int shift, int out_zero, void *scratch)
{
    const ld_scaling q = {
        in_offset, weight_offset, &multiplier, &shift, 0, out_zero, INT16_MIN, INT16_MAX};
    return ld_batch_matmul_i16_i16(out, out_shape, weight, weight_shape, in, in_shape,
                                   transposes_weight, transposes_in, &q, scratch);
}
