/* Stand-ins for nnlib's pools. Padding counts for neither the maximum nor the mean. */

/* Returns an upper bound on the scratch that HiFi 4 and HiFi 5 ask for. */
static int ld_pool_scratch(ld_window w, int is_average, int element_bytes)
{
    const int padded = ld_padded_size(w.width, w.left, w.kernel_width, w.x_stride, w.out_width);
    /* An image with a single channel is pooled along whole padded rows. */
    const int depth = w.channels == 1 ? 16 : w.channels;
    const int columns = w.channels == 1 ? padded + w.kernel_width : w.width;
    const int divisors = element_bytes == 4 ? w.out_height * w.out_width : 0;
    if (!is_average) return 32 + element_bytes * depth * (2 * padded + w.kernel_width + 32);
    return 128 + 8 * depth * (columns + 1) + 4 * (w.out_height + w.out_width + divisors);
}

/* Returns 1 / count in Q31, rounded up. */
static long long ld_pool_reciprocal(int count)
{
    return count > 1 ? ((1LL << 31) + count - 1) / count : INT32_MAX;
}

/* nnlib multiplies by a reciprocal, and rounds ties away from zero. For a window of more than 1024
 * elements, it uses 1 / rows times 1 / columns, counting those that lie in the image. */
static T ld_average_T(ACCUM sum, int rows, int columns, int area)
{
    const long long reciprocal = area <= 1024
                                     ? ld_pool_reciprocal(rows * columns)
                                     : ld_pool_reciprocal(rows) * ld_pool_reciprocal(columns) >> 31;
    return (T)((sum * reciprocal + (1LL << 30) - (sum < 0)) >> 31);
}

static float ld_average_f32(float sum, int rows, int columns, int area)
{
    (void)area;
    return sum * (1 / (float)(rows * columns));
}

/* Returns how many of a window's rows or columns lie in the image, or 1 if none does. */
static int ld_overlap(int start, int window, int size)
{
    return ld_larger((start + window < size ? start + window : size) - ld_larger(start, 0), 1);
}

/* Pools one image. The core's maximum may lose a NaN, so this stand-in always loses it. */
static int ld_pool_T(T *out, const T *in, ld_window w, int is_average, void *scratch)
{
    const int pixels = w.out_height * w.out_width, area = w.kernel_height * w.kernel_width;
    LD_REQUIRE(ld_is_window(w));
    LD_REQUIRE(!is_average || sizeof(T) == 4 || ld_larger(w.kernel_height, w.kernel_width) <= 256);
    LD_REQUIRE(LD_ARE_APART(out, pixels * w.channels, in, w.height * w.width * w.channels));
    LD_REQUIRE(ld_fill_scratch(scratch, ld_pool_scratch(w, is_average, sizeof(T))));
    for (int pixel = 0; pixel < pixels; pixel++) {
        const int y = pixel / w.out_width * w.y_stride - w.top;
        const int x = pixel % w.out_width * w.x_stride - w.left;
        const int rows = ld_overlap(y, w.kernel_height, w.height);
        const int columns = ld_overlap(x, w.kernel_width, w.width);
        for (int channel = 0; channel < w.channels; channel++) {
            ACCUM sum = 0;
            T peak = T_MIN;
            for (int tap = 0; tap < area; tap++) {
                const int offset = ld_tap_offset(&w, pixel, tap);
                if (offset < 0) continue;
                if (in[offset + channel] > peak) peak = in[offset + channel];
                sum += in[offset + channel];
            }
            *out++ = is_average ? ld_average_T(sum, rows, columns, area) : peak;
        }
    }
    return 0;
}

static int xa_nn_avgpool_getsize(
    int channels, int in_precision, int out_precision, int height, int width, int kernel_height,
    int kernel_width, int x_stride, int y_stride, int left, int top, int out_height, int out_width,
    int in_format, int out_format)
{
    const ld_window w = LD_WINDOW_OF_ARGUMENTS;
    LD_REQUIRE(ld_is_window(w) && in_precision == out_precision && !in_format && !out_format);
    return ld_pool_scratch(w, 1, ld_precision_bytes(in_precision));
}

static int xa_nn_avgpool_f32(
    float *out, const float *in, int height, int width, int channels, int kernel_height,
    int kernel_width, int x_stride, int y_stride, int left, int top, int out_height, int out_width,
    int in_format, int out_format, void *scratch)
{
    const ld_window w = LD_WINDOW_OF_ARGUMENTS;
    return in_format || out_format ? -1 : ld_pool_f32(out, in, w, 1, scratch);
}

static int xa_nn_avgpool_8(
    int8_t *out, const int8_t *in, int height, int width, int channels, int kernel_height,
    int kernel_width, int x_stride, int y_stride, int left, int top, int out_height, int out_width,
    int in_format, int out_format, void *scratch)
{
    const ld_window w = LD_WINDOW_OF_ARGUMENTS;
    return in_format || out_format ? -1 : ld_pool_i8(out, in, w, 1, scratch);
}

static int xa_nn_avgpool_asym8u(
    uint8_t *out, const uint8_t *in, int height, int width, int channels, int kernel_height,
    int kernel_width, int x_stride, int y_stride, int left, int top, int out_height, int out_width,
    int in_format, int out_format, void *scratch)
{
    const ld_window w = LD_WINDOW_OF_ARGUMENTS;
    return in_format || out_format ? -1 : ld_pool_u8(out, in, w, 1, scratch);
}

static int xa_nn_avgpool_16(
    int16_t *out, const int16_t *in, int height, int width, int channels, int kernel_height,
    int kernel_width, int x_stride, int y_stride, int left, int top, int out_height, int out_width,
    int in_format, int out_format, void *scratch)
{
    const ld_window w = LD_WINDOW_OF_ARGUMENTS;
    LD_REQUIRE(ld_is_aligned(out, 16) && ld_is_aligned(in, 16)); /* HiFi 5 needs this. */
    return in_format || out_format ? -1 : ld_pool_i16(out, in, w, 1, scratch);
}

static int xa_nn_maxpool_getsize(
    int channels, int in_precision, int out_precision, int height, int width, int kernel_height,
    int kernel_width, int x_stride, int y_stride, int left, int top, int out_height, int out_width,
    int in_format, int out_format)
{
    const ld_window w = LD_WINDOW_OF_ARGUMENTS;
    LD_REQUIRE(ld_is_window(w) && in_precision == out_precision && !in_format && !out_format);
    return ld_pool_scratch(w, 0, ld_precision_bytes(in_precision));
}

static int xa_nn_maxpool_f32(
    float *out, const float *in, int height, int width, int channels, int kernel_height,
    int kernel_width, int x_stride, int y_stride, int left, int top, int out_height, int out_width,
    int in_format, int out_format, void *scratch)
{
    const ld_window w = LD_WINDOW_OF_ARGUMENTS;
    return in_format || out_format ? -1 : ld_pool_f32(out, in, w, 0, scratch);
}

static int xa_nn_maxpool_8(
    int8_t *out, const int8_t *in, int height, int width, int channels, int kernel_height,
    int kernel_width, int x_stride, int y_stride, int left, int top, int out_height, int out_width,
    int in_format, int out_format, void *scratch)
{
    const ld_window w = LD_WINDOW_OF_ARGUMENTS;
    return in_format || out_format ? -1 : ld_pool_i8(out, in, w, 0, scratch);
}

static int xa_nn_maxpool_asym8u(
    uint8_t *out, const uint8_t *in, int height, int width, int channels, int kernel_height,
    int kernel_width, int x_stride, int y_stride, int left, int top, int out_height, int out_width,
    int in_format, int out_format, void *scratch)
{
    const ld_window w = LD_WINDOW_OF_ARGUMENTS;
    return in_format || out_format ? -1 : ld_pool_u8(out, in, w, 0, scratch);
}

static int xa_nn_maxpool_16(
    int16_t *out, const int16_t *in, int height, int width, int channels, int kernel_height,
    int kernel_width, int x_stride, int y_stride, int left, int top, int out_height, int out_width,
    int in_format, int out_format, void *scratch)
{
    const ld_window w = LD_WINDOW_OF_ARGUMENTS;
    return in_format || out_format ? -1 : ld_pool_i16(out, in, w, 0, scratch);
}
