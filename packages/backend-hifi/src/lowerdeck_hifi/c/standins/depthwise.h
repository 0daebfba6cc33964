/* Stand-ins for nnlib's depthwise convolutions. The weight is [height, width, out channels], and
 * comes before the input. */

/* Returns an upper bound on the scratch that HiFi 4 and HiFi 5 ask for. */
static int ld_depthwise_scratch(ld_window w, int multiple, int element_bytes)
{
    const int depth = ld_round_up(w.channels * multiple, 16);
    const int rows = ld_padded_size(w.height, w.top, w.kernel_height, w.y_stride, w.out_height);
    return 256 + depth * ld_larger((rows + w.kernel_height) * w.kernel_width * element_bytes, 48);
}

static int xa_nn_conv2d_depthwise_getsize(
    int height, int width, int channels, int kernel_height, int kernel_width, int multiple,
    int x_stride, int y_stride, int left, int top, int out_height, int out_width, int precision,
    int in_format)
{
    const ld_window w = LD_WINDOW_OF_ARGUMENTS;
    LD_REQUIRE(ld_is_window(w) && multiple > 0 && in_format == 0);
    return ld_depthwise_scratch(w, multiple, ld_precision_bytes(precision));
}

static int ld_depthwise_T_R(T *out, const R *weight, const T *in, const ACCUM *bias, ld_window w,
                            int multiple, const ld_scaling *q, void *scratch)
{
    const int pixels = w.out_height * w.out_width, taps = w.kernel_height * w.kernel_width;
    const int out_channels = w.channels * multiple;
    LD_REQUIRE(ld_is_window(w) && w.x_stride <= w.kernel_width && w.y_stride <= w.kernel_height);
    LD_REQUIRE(multiple > 0 && LD_IS_VALID(bias) && ld_is_scaling_T(q, out_channels));
    LD_REQUIRE(LD_ARE_APART(out, pixels * out_channels, in, w.height * w.width * w.channels));
    LD_REQUIRE(LD_ARE_APART(out, pixels * out_channels, weight, taps * out_channels));
    LD_REQUIRE(ld_fill_scratch(scratch, ld_depthwise_scratch(w, multiple, sizeof(T))));
    for (int pixel = 0; pixel < pixels; pixel++) {
        for (int channel = 0; channel < out_channels; channel++) {
            ACCUM sum = bias[channel];
            for (int tap = 0; tap < taps; tap++) {
                const int offset = ld_tap_offset(&w, pixel, tap);
                const R *factor = weight + tap * out_channels + channel;
                if (offset >= 0) sum += ld_dot_T_R(in + offset + channel / multiple, factor, 1, q);
            }
            *out++ = ld_finish_T(sum, q, channel);
        }
    }
    return 0;
}

static int xa_nn_conv2d_depthwise_f32(
    float *out, const float *weight, const float *in, const float *bias, int height, int width,
    int channels, int kernel_height, int kernel_width, int multiple, int x_stride, int y_stride,
    int left, int top, int out_height, int out_width, int in_format, int out_format, void *scratch)
{
    const ld_window w = LD_WINDOW_OF_ARGUMENTS;
    LD_REQUIRE(in_format == 0 && out_format == 0);
    return ld_depthwise_f32_f32(out, weight, in, bias, w, multiple, NULL, scratch);
}

static int xa_nn_conv2d_depthwise_asym8uxasym8u(
    uint8_t *out, const uint8_t *weight, const uint8_t *in, const int *bias, int height, int width,
    int channels, int kernel_height, int kernel_width, int multiple, int x_stride, int y_stride,
    int left, int top, int out_height, int out_width, int in_offset, int weight_offset,
    int multiplier, int shift, int out_zero, int in_format, int out_format, void *scratch)
{
    const ld_window w = LD_WINDOW_OF_ARGUMENTS;
    const ld_scaling q = {in_offset, weight_offset, &multiplier, &shift, 0, out_zero, 0, 255};
    LD_REQUIRE(in_format == 0 && out_format == 0);
    return ld_depthwise_u8_u8(out, weight, in, bias, w, multiple, &q, scratch);
}

static int xa_nn_conv2d_depthwise_v2_per_chan_sym8sxasym8s(
    int8_t *out, const int8_t *weight, const int8_t *in, const int *bias, int height, int width,
    int channels, int kernel_height, int kernel_width, int multiple, int x_stride, int y_stride,
    int left, int top, int out_height, int out_width, int in_offset, const int *multipliers,
    const int *shifts, int out_zero, int in_format, int out_format, void *scratch, int low,
    int high, void *dma)
{
    const ld_window w = LD_WINDOW_OF_ARGUMENTS;
    const ld_scaling q = {in_offset, 0, multipliers, shifts, 1, out_zero, low, high};
    LD_REQUIRE(in_format == 0 && out_format == 0 && dma == NULL);
    return ld_depthwise_i8_i8(out, weight, in, bias, w, multiple, &q, scratch);
}

static int xa_nn_conv2d_depthwise_v2_per_chan_sym8sxsym16s(
    int16_t *out, const int8_t *weight, const int16_t *in, const long long *bias, int height,
    int width, int channels, int kernel_height, int kernel_width, int multiple, int x_stride,
    int y_stride, int left, int top, int out_height, int out_width, int in_offset,
    const int *multipliers, const int *shifts, int out_zero, int in_format, int out_format,
    void *scratch, int low, int high, void *dma)
{
    const ld_window w = LD_WINDOW_OF_ARGUMENTS;
    const ld_scaling q = {in_offset, 0, multipliers, shifts, 1, out_zero, low, high};
    LD_REQUIRE(in_format == 0 && out_format == 0 && dma == NULL);
    return ld_depthwise_i16_i8(out, weight, in, bias, w, multiple, &q, scratch);
}
