/* Reductions along the middle axis of [rows, count, width]. The inner loops run along memory, so
 * that a compiler can vectorize them. */

/* A compiler may not reorder one sum of floats, so there are eight, which also round less. */
static WIDE ld_row_sum_T(const T *in, int count)
{
    WIDE lanes[8] = {0}, sum = 0;
    for (; count >= 8; count -= 8, in += 8) {
        for (int lane = 0; lane < 8; lane++) lanes[lane] += in[lane];
    }
    for (int lane = 0; lane < 8; lane++) sum += lanes[lane] + (lane < count ? in[lane] : 0);
    return sum;
}

/* The body of a reduction. `result` is written in terms of what is `held` so far, and of x. */
#define LD_FOLD(type, result) \
    for (int row = 0; row < rows; row++, in += count * width, out += width) { \
        memcpy(out, in, (size_t)width * sizeof(type)); \
        for (int i = 1; i < count; i++) { \
            for (int column = 0; column < width; column++) { \
                const type held = out[column], x = in[i * width + column]; \
                out[column] = result; \
            } \
        } \
    } \
    return 0

static int ld_sum_T(T *restrict out, const T *restrict in, int rows, int count, int width)
{
    if (width > 1) {
        LD_FOLD(T, (T)(held + x));
    }
    for (int row = 0; row < rows; row++) out[row] = (T)ld_row_sum_T(in + row * count, count);
    return 0;
}

static int ld_mean_f32(float *out, const float *in, int rows, int count, int width)
{
    const int status = ld_sum_f32(out, in, rows, count, width);
    for (int i = 0; i < rows * width; i++) out[i] /= (float)count;
    return status;
}

static int ld_product_T(T *restrict out, const T *restrict in, int rows, int count, int width)
{
    LD_FOLD(T, (T)((WIDE)held * x));
}

/* Here and below NaN wins, as in PyTorch. */
static int ld_amax_T(T *restrict out, const T *restrict in, int rows, int count, int width)
{
    LD_FOLD(T, (x > held) | (x != x) ? x : held);
}

static int ld_amin_T(T *restrict out, const T *restrict in, int rows, int count, int width)
{
    LD_FOLD(T, (x < held) | (x != x) ? x : held);
}

static int ld_cumsum_T(T *restrict out, const T *restrict in, int rows, int count, int width)
{
    for (int row = 0; row < rows; row++, in += count * width, out += count * width) {
        memcpy(out, in, (size_t)width * sizeof(T));
        for (int i = width; i < count * width; i++) out[i] = (T)(out[i - width] + in[i]);
    }
    return 0;
}
