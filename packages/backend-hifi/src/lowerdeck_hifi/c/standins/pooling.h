/* Stand-ins for nnlib's pools. Padding counts for neither the maximum nor the mean. */

/* An upper bound on what HiFi 4 and HiFi 5 ask for. */
static int ld_pool_scratch(ld_window w, int is_average, int element_bytes)
{
    const int padded = ld_padded_size(w.width, w.left, w.kernel_width, w.x_stride, w.out_width);
    /* One channel is pooled along whole padded rows. */
    const int depth = w.channels == 1 ? 16 : w.channels;
    const int columns = w.channels == 1 ? padded + w.kernel_width : w.width;
    const int divisors = element_bytes == 4 ? w.out_height * w.out_width : 0;
    if (!is_average) return 32 + element_bytes * depth * (2 * padded + w.kernel_width + 32);
    return 128 + 8 * depth * (columns + 1) + 4 * (w.out_height + w.out_width + divisors);
}

/* Ties go away from zero. */
static T ld_average_T(WIDE sum, int count)
{
    return (T)((sum + (sum < 0 ? -count : count) / 2) / count);
}

static float ld_average_f32(float sum, int count)
{
    return sum / (float)count;
}

static int ld_pool_T(T *out, const T *in, ld_window w, int is_average, void *scratch)
{
    const int pixels = w.out_height * w.out_width;
    LD_REQUIRE(ld_is_window(w));
    LD_REQUIRE(!is_average || sizeof(T) == 4 || ld_larger(w.kernel_height, w.kernel_width) <= 256);
    LD_REQUIRE(LD_ARE_APART(out, pixels * w.channels, in, w.height * w.width * w.channels));
    LD_REQUIRE(ld_take_scratch(scratch, ld_pool_scratch(w, is_average, sizeof(T))));
    for (int pixel = 0; pixel < pixels; pixel++) {
        for (int channel = 0; channel < w.channels; channel++) {
            WIDE sum = 0;
            T peak = T_MIN;
            int count = 0;
            for (int tap = 0; tap < w.kernel_height * w.kernel_width; tap++) {
                const int offset = ld_tap_offset(&w, pixel, tap);
                if (offset < 0) continue;
                const T x = in[offset + channel];
                if (x > peak || isnan((float)x)) peak = x;
                sum += x;
                count++;
            }
            *out++ = is_average ? ld_average_T(sum, ld_larger(count, 1)) : peak;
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
