/* Reductions along the middle axis of [rows, count, width]. The inner loops run along memory, so
 * that a compiler can vectorize them. */

/* The body of a reduction. `result` is an expression in x and in `held`, the result so far. */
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

/* Integers wrap around, as PyTorch's do, and so are added and multiplied unsigned. */
static int ld_sum_T(T *restrict out, const T *restrict in, int rows, int count, int width)
{
    LD_FOLD(T, (T)((uint64_t)held + (uint64_t)x));
}

static int ld_product_T(T *restrict out, const T *restrict in, int rows, int count, int width)
{
    LD_FOLD(T, (T)((uint64_t)held * (uint64_t)x));
}

static int ld_product_f32(float *restrict out, const float *restrict in, int rows, int count,
                          int width)
{
    LD_FOLD(float, held * x);
}

/* A NaN is both the maximum and the minimum, as in PyTorch. */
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
        for (int i = width; i < count * width; i++) {
            out[i] = (T)((uint64_t)out[i - width] + (uint64_t)in[i]);
        }
    }
    return 0;
}
