/* Norms of each row of floats. Each may overwrite its input. */

typedef struct {
    float sum, squares;
} ld_moments;

/* Returns the sums of x - center and of its square. Summing by halves keeps the error low. */
static ld_moments ld_moments_about(const float *in, int count, float center)
{
    if (count > 16 * LD_LANES) {
        const ld_moments a = ld_moments_about(in, count / 2, center);
        const ld_moments b = ld_moments_about(in + count / 2, count - count / 2, center);
        const ld_moments both = {a.sum + b.sum, a.squares + b.squares};
        return both;
    }
    float sums[LD_LANES] = {0}, squares[LD_LANES] = {0};
    for (int first = 0; first < count; first += LD_LANES) {
        const int lanes = count - first < LD_LANES ? count - first : LD_LANES;
        for (int lane = 0; lane < lanes; lane++) {
            const float deviation = in[first + lane] - center;
            sums[lane] += deviation;
            squares[lane] += deviation * deviation;
        }
    }
    const ld_moments moments = {ld_fold_lanes(sums), ld_fold_lanes(squares)};
    return moments;
}

static int ld_layer_norm_f32(float *out, const float *in, const float *weight, const float *bias,
                             int rows, int count, float epsilon)
{
    for (int row = 0; row < rows; row++, in += count, out += count) {
        const float mean = ld_row_sum(in, count) / (float)count;
        const ld_moments moments = ld_moments_about(in, count, mean);
        /* The mean's rounding error, which `factor` would magnify in a near-constant row. */
        const float offset = moments.sum / (float)count;
        const float variance = fabsf(moments.squares / (float)count - offset * offset);
        const float factor = 1 / sqrtf(variance + epsilon);
        for (int i = 0; i < count; i++) {
            out[i] = (in[i] - mean - offset) * factor * weight[i] + bias[i];
        }
    }
    return 0;
}

static int ld_rms_norm_f32(float *out, const float *in, const float *weight, int rows, int count,
                           float epsilon)
{
    for (int row = 0; row < rows; row++, in += count, out += count) {
        const float mean_square = ld_moments_about(in, count, 0).squares / (float)count;
        const float factor = 1 / sqrtf(mean_square + epsilon);
        for (int i = 0; i < count; i++) out[i] = in[i] * factor * weight[i];
    }
    return 0;
}
