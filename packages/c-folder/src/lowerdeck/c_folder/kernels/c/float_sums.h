/* Sums of floats along the middle axis of [rows, count, width], as accurate as PyTorch's at any
 * length. They need no doubles, which small cores lack. Build them without -ffast-math. */

/* How many sums are kept side by side, so that a compiler can hold them in vectors. */
#define LD_LANES 16

/* Sums at most LD_LANES neighbouring columns. The two halves are summed separately, so that the
 * error grows with the logarithm of the count, as does the depth of the recursion. */
static void ld_column_sums(float *restrict out, const float *restrict in, int count, int stride,
                           int columns)
{
    if (count > 16) {
        float rest[LD_LANES];
        ld_column_sums(out, in, count / 2, stride, columns);
        ld_column_sums(rest, in + count / 2 * stride, count - count / 2, stride, columns);
        for (int column = 0; column < columns; column++) out[column] += rest[column];
        return;
    }
    for (int column = 0; column < columns; column++) out[column] = 0;
    for (int i = 0; i < count; i++) {
        for (int column = 0; column < columns; column++) out[column] += in[i * stride + column];
    }
}

/* Adds up LD_LANES floats in pairs, and overwrites them. */
static float ld_fold_lanes(float *lanes)
{
    for (int half = LD_LANES / 2; half; half /= 2) {
        for (int lane = 0; lane < half; lane++) lanes[lane] += lanes[lane + half];
    }
    return lanes[0];
}

static float ld_row_sum(const float *in, int count)
{
    float lanes[LD_LANES], tail = 0;
    for (int i = count - count % LD_LANES; i < count; i++) tail += in[i];
    if (count < LD_LANES) return tail;
    ld_column_sums(lanes, in, count / LD_LANES, LD_LANES, LD_LANES);
    return ld_fold_lanes(lanes) + tail;
}

static int ld_sum_f32(float *restrict out, const float *restrict in, int rows, int count, int width)
{
    for (int row = 0; row < rows; row++, in += count * width, out += width) {
        if (width == 1) {
            *out = ld_row_sum(in, count);
            continue;
        }
        for (int first = 0; first < width; first += LD_LANES) {
            const int columns = width - first < LD_LANES ? width - first : LD_LANES;
            ld_column_sums(out + first, in + first, count, width, columns);
        }
    }
    return 0;
}

static int ld_mean_f32(float *out, const float *in, int rows, int count, int width)
{
    const int status = ld_sum_f32(out, in, rows, count, width);
    for (int i = 0; i < rows * width; i++) out[i] /= (float)count;
    return status;
}

/* PyTorch keeps the running sum in a double. This keeps a float and its rounding error, which
 * Knuth's two-sum finds exactly. */
static int ld_cumsum_f32(float *restrict out, const float *restrict in, int rows, int count,
                         int width)
{
    for (int line = 0; line < rows * width; line++) {
        const int start = line / width * count * width + line % width;
        float sum = 0, lost = 0;
        for (int i = 0; i < count; i++) {
            const float x = in[start + i * width], rough = sum + x, taken = rough - sum;
            const float error = lost + ((sum - (rough - taken)) + (x - taken));
            /* After an infinity the error is NaN, and there is nothing to correct. */
            const float correction = error == error ? error : 0.0f;
            out[start + i * width] = sum = rough + correction;
            lost = correction - (sum - rough);
        }
    }
    return 0;
}
