/* Pools over one channels-last image. */

/* The bottom and right padding follow from the size of the result. */
#define LD_POOL_PARAMETERS \
    int height, int width, int channels, int kernel_height, int kernel_width, int x_stride, \
    int y_stride, int left, int top, int out_height, int out_width

/* The rows or columns of a window that lie in the image. */
typedef struct {
    int start, stop;
} ld_extent;

static ld_extent ld_extent_at(int position, int stride, int padding, int window, int size)
{
    const int start = position * stride - padding, stop = start + window;
    const ld_extent extent = {start > 0 ? start : 0, stop < size ? stop : size};
    return extent;
}

/* Returns sum / count, with ties rounded away from zero. */
static T ld_window_mean_T(ACCUM sum, int count)
{
    return (T)(count > 0 ? (sum + (sum < 0 ? -count : count) / 2) / count : 0);
}

static float ld_window_mean_f32(float sum, int count)
{
    return sum / (float)count;
}

/* Averages each window without its padding. This divides, since a reciprocal would round twice. */
static int ld_avg_pool_T(T *restrict out, const T *restrict in, LD_POOL_PARAMETERS)
{
    for (int pixel = 0; pixel < out_height * out_width; pixel++) {
        const ld_extent ys = ld_extent_at(pixel / out_width, y_stride, top, kernel_height, height);
        const ld_extent xs = ld_extent_at(pixel % out_width, x_stride, left, kernel_width, width);
        const int count = (ys.stop - ys.start) * (xs.stop - xs.start);
        for (int first = 0; first < channels; first += LD_LANES) {
            const int lanes = channels - first < LD_LANES ? channels - first : LD_LANES;
            ACCUM sums[LD_LANES] = {0};
            for (int y = ys.start; y < ys.stop; y++) {
                for (int x = xs.start; x < xs.stop; x++) {
                    const T *source = in + (y * width + x) * channels + first;
                    for (int lane = 0; lane < lanes; lane++) sums[lane] += source[lane];
                }
            }
            for (int lane = 0; lane < lanes; lane++) *out++ = ld_window_mean_T(sums[lane], count);
        }
    }
    return 0;
}

/* Finds the maximum of each window without its padding. A NaN is the maximum, as in PyTorch. */
static int ld_max_pool_T(T *restrict out, const T *restrict in, LD_POOL_PARAMETERS)
{
    for (int pixel = 0; pixel < out_height * out_width; pixel++, out += channels) {
        const ld_extent ys = ld_extent_at(pixel / out_width, y_stride, top, kernel_height, height);
        const ld_extent xs = ld_extent_at(pixel % out_width, x_stride, left, kernel_width, width);
        for (int i = 0; i < channels; i++) out[i] = T_MIN;
        for (int y = ys.start; y < ys.stop; y++) {
            for (int x = xs.start; x < xs.stop; x++) {
                const T *source = in + (y * width + x) * channels;
                for (int i = 0; i < channels; i++) {
                    const T held = out[i], next = source[i];
                    out[i] = (next > held) | (next != next) ? next : held;
                }
            }
        }
    }
    return 0;
}
