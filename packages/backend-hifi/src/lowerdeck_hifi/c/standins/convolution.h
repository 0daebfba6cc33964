/* Stand-ins for nnlib's standard and grouped convolutions. The weight is
 * [out channels, height, width, depth], where the depth is the input channels of one group. */

/* Returns an upper bound on the scratch that HiFi 4 and HiFi 5 ask for. They rotate an image of a
 * single row, and run it as a single column. */
static int ld_convolution_scratch(ld_window w, int out_channels, int element_bytes)
{
    const int is_row = w.height == 1 && w.kernel_height == 1 && w.out_height == 1;
    const int rows =
        is_row ? ld_padded_size(w.width, w.left, w.kernel_width, w.x_stride, w.out_width)
               : ld_padded_size(w.height, w.top, w.kernel_height, w.y_stride, w.out_height);
    const int columns = is_row ? 1 : w.kernel_width, taps = w.kernel_height * w.kernel_width;
    const int filter = w.channels % 4 ? out_channels * taps : 0;
    const int int16_bytes = out_channels * (taps / columns) * ld_round_up(columns * w.channels, 8);
    const int bytes = ((rows + 15) * columns + filter) * ld_round_up(w.channels, 4) * element_bytes;
    return 256 + ld_larger(bytes, element_bytes == 2 ? int16_bytes : 0);
}

/* Returns the scratch that the uint8 and float kernels use. They never rotate a row, although
 * getsize assumes so, and may thus use more than it says. Their buffer grows by whole rows to a
 * multiple of 16 bytes. */
static int ld_unrotated_scratch(ld_window w, int out_channels, int element_bytes)
{
    int rows = ld_padded_size(w.height, w.top, w.kernel_height, w.y_stride, w.out_height);
    while (rows * w.kernel_width * w.channels * element_bytes % 16) rows++;
    rows += w.channels % 4 ? out_channels * w.kernel_height : 0;
    return 256 + rows * w.kernel_width * ld_round_up(w.channels, 4) * element_bytes;
}

static int ld_are_groups(int channels, int depth, int out_channels)
{
    return ld_within(depth, 1, channels) && channels % depth == 0 && out_channels > 0 &&
           out_channels % (channels / depth) == 0;
}

/* nnlib runs groups of one channel as a depthwise convolution, with other scratch. Lowerdeck calls
 * that kernel itself, so the grouped stand-ins refuse them. */
static int xa_nn_conv2d_getsize(
    int height, int width, int channels, int kernel_height, int kernel_width, int depth,
    int y_dilation, int x_dilation, int y_stride, int top, int x_stride, int left, int out_height,
    int out_width, int out_channels, int in_precision, int weight_precision, int out_format)
{
    ld_window w = LD_WINDOW_OF_ARGUMENTS;
    LD_REQUIRE(ld_is_window(w) && depth > 1 && ld_are_groups(channels, depth, out_channels));
    LD_REQUIRE(y_dilation == 1 && x_dilation == 1 && weight_precision != 0 && out_format == 0);
    w.channels = depth;
    return ld_convolution_scratch(w, out_channels, ld_precision_bytes(in_precision));
}

static int xa_nn_conv2d_std_getsize(
    int height, int width, int channels, int kernel_height, int kernel_width, int kernel_channels,
    int y_stride, int top, int x_stride, int left, int out_height, int out_width, int out_channels,
    int in_precision, int weight_precision, int y_dilation, int x_dilation, int out_format)
{
    const ld_window w = LD_WINDOW_OF_ARGUMENTS;
    LD_REQUIRE(ld_is_window(w) && kernel_channels == channels && weight_precision != 0);
    LD_REQUIRE(y_dilation == 1 && x_dilation == 1 && out_format == 0);
    return ld_convolution_scratch(w, out_channels, ld_precision_bytes(in_precision));
}

static int ld_convolve_T_R(T *out, const T *in, const R *weight, const ACCUM *bias, ld_window w,
                           int depth, int out_channels, const ld_scaling *q, int out_format,
                           void *scratch)
{
    const int pixels = w.out_height * w.out_width, taps = w.kernel_height * w.kernel_width;
    ld_window group = w;
    group.channels = depth;
    LD_REQUIRE(ld_is_window(w) && w.x_stride <= w.kernel_width && out_format == 0);
    LD_REQUIRE(ld_are_groups(w.channels, depth, out_channels));
    LD_REQUIRE(LD_IS_VALID(bias) && ld_is_scaling_T(q, out_channels));
    LD_REQUIRE(LD_ARE_APART(out, pixels * out_channels, in, w.height * w.width * w.channels));
    LD_REQUIRE(LD_ARE_APART(out, pixels * out_channels, weight, out_channels * taps * depth));
    LD_REQUIRE(sizeof(T) == 1 || (ld_is_aligned(out, 16) && ld_is_aligned(in, 16) &&
                                  ld_is_aligned(weight, 16) && ld_is_aligned(bias, 16)));
    LD_REQUIRE(ld_fill_scratch(scratch, ld_convolution_scratch(group, out_channels, sizeof(T))));
    const int filters_per_group = out_channels / (w.channels / depth);
    for (int pixel = 0; pixel < pixels; pixel++) {
        for (int channel = 0; channel < out_channels; channel++) {
            const T *const first = in + channel / filters_per_group * depth;
            ACCUM sum = bias[channel];
            for (int tap = 0; tap < taps; tap++) {
                const int offset = ld_tap_offset(&w, pixel, tap);
                const R *filter = weight + (channel * taps + tap) * depth;
                if (offset >= 0) sum += ld_dot_T_R(first + offset, filter, depth, q);
            }
            *out++ = ld_finish_T(sum, q, channel);
        }
    }
    return 0;
}

static int xa_nn_conv2d_std_f32(
    float *out, const float *in, const float *weight, const float *bias, int height, int width,
    int channels, int kernel_height, int kernel_width, int out_channels, int x_stride, int y_stride,
    int left, int top, int out_height, int out_width, int out_format, void *scratch)
{
    const ld_window w = LD_WINDOW_OF_ARGUMENTS;
    /* Releases disagree on how the weights of an odd number of channels are padded. */
    LD_REQUIRE(channels % 2 == 0);
    LD_REQUIRE(ld_is_window(w));
    LD_REQUIRE(ld_fill_scratch(scratch, ld_unrotated_scratch(w, out_channels, 4)));
    return ld_convolve_f32_f32(
        out, in, weight, bias, w, channels, out_channels, NULL, out_format, scratch);
}

static int xa_nn_conv2d_std_asym8uxasym8u(
    uint8_t *out, const uint8_t *in, const uint8_t *weight, const int *bias, int height, int width,
    int channels, int kernel_height, int kernel_width, int out_channels, int x_stride, int y_stride,
    int left, int top, int out_height, int out_width, int in_offset, int weight_offset,
    int multiplier, int shift, int out_zero, int out_format, void *scratch)
{
    const ld_window w = LD_WINDOW_OF_ARGUMENTS;
    const ld_scaling q = {in_offset, weight_offset, &multiplier, &shift, 0, out_zero, 0, 255};
    LD_REQUIRE(ld_is_window(w));
    LD_REQUIRE(ld_fill_scratch(scratch, ld_unrotated_scratch(w, out_channels, 1)));
    return ld_convolve_u8_u8(
        out, in, weight, bias, w, channels, out_channels, &q, out_format, scratch);
}

static int xa_nn_conv2d_std_v2_per_chan_sym8sxasym8s(
    int8_t *out, const int8_t *in, const int8_t *weight, const int *bias, int height, int width,
    int channels, int kernel_height, int kernel_width, int out_channels, int x_stride, int y_stride,
    int left, int top, int out_height, int out_width, int in_offset, int *multipliers, int *shifts,
    int out_zero, int out_format, void *scratch, int low, int high, void *dma)
{
    const ld_window w = LD_WINDOW_OF_ARGUMENTS;
    const ld_scaling q = {in_offset, 0, multipliers, shifts, 1, out_zero, low, high};
    LD_REQUIRE(dma == NULL);
    return ld_convolve_i8_i8(
        out, in, weight, bias, w, channels, out_channels, &q, out_format, scratch);
}

static int xa_nn_conv2d_std_v2_per_chan_sym8sxsym16s(
    int16_t *out, const int16_t *in, const int8_t *weight, const long long *bias, int height,
    int width, int channels, int kernel_height, int kernel_width, int out_channels, int x_stride,
    int y_stride, int left, int top, int out_height, int out_width, int in_offset, int *multipliers,
    int *shifts, int out_zero, int out_format, void *scratch, int low, int high, void *dma)
{
    const ld_window w = LD_WINDOW_OF_ARGUMENTS;
    const ld_scaling q = {in_offset, 0, multipliers, shifts, 1, out_zero, low, high};
    LD_REQUIRE(dma == NULL);
    return ld_convolve_i16_i8(
        out, in, weight, bias, w, channels, out_channels, &q, out_format, scratch);
}

static int xa_nn_conv2d_per_chan_sym8sxasym8s(
    int8_t *out, const int8_t *in, const int8_t *weight, const int *bias, int height,
    int width, int channels, int kernel_height, int kernel_width, int depth, int y_dilation,
    int x_dilation, int out_channels, int x_stride, int y_stride, int left, int top, int out_height,
    int out_width, int in_offset, int *multipliers, int *shifts, int out_zero, int out_format,
    void *scratch)
{
    const ld_window w = LD_WINDOW_OF_ARGUMENTS;
    const ld_scaling q = {in_offset, 0, multipliers, shifts, 1, out_zero, INT8_MIN, INT8_MAX};
    LD_REQUIRE(depth > 1 && y_dilation == 1 && x_dilation == 1);
    return ld_convolve_i8_i8(
        out, in, weight, bias, w, depth, out_channels, &q, out_format, scratch);
}

static int xa_nn_conv2d_per_chan_sym8sxsym16s(
    int16_t *out, const int16_t *in, const int8_t *weight, const long long *bias, int height,
    int width, int channels, int kernel_height, int kernel_width, int depth, int y_dilation,
    int x_dilation, int out_channels, int x_stride, int y_stride, int left, int top, int out_height,
    int out_width, int in_offset, int *multipliers, int *shifts, int out_zero, int out_format,
    void *scratch)
{
    const ld_window w = LD_WINDOW_OF_ARGUMENTS;
    const ld_scaling q = {in_offset, 0, multipliers, shifts, 1, out_zero, INT16_MIN, INT16_MAX};
    LD_REQUIRE(depth > 1 && y_dilation == 1 && x_dilation == 1);
    return ld_convolve_i16_i8(
        out, in, weight, bias, w, depth, out_channels, &q, out_format, scratch);
}
