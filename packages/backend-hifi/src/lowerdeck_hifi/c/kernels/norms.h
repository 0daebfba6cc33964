/* Norms of each row of floats. Each may write over its input. */

/* The mean of (x - center)^2, in eight sums that a compiler can keep in vectors. */
static float ld_mean_square(const float *in, int count, float center)
{
    float lanes[8] = {0};
    int i = 0;
    for (; i + 8 <= count; i += 8) {
        for (int lane = 0; lane < 8; lane++) {
            lanes[lane] += (in[i + lane] - center) * (in[i + lane] - center);
        }
    }
    for (; i < count; i++) lanes[0] += (in[i] - center) * (in[i] - center);
    return ld_row_sum_f32(lanes, 8) / (float)count;
}

static int ld_layer_norm_f32(float *out, const float *in, const float *weight, const float *bias,
                             int rows, int count, float epsilon)
{
    for (int row = 0; row < rows; row++, in += count, out += count) {
        const float mean = ld_row_sum_f32(in, count) / (float)count;
        const float factor = 1 / sqrtf(ld_mean_square(in, count, mean) + epsilon);
        for (int i = 0; i < count; i++) out[i] = (in[i] - mean) * factor * weight[i] + bias[i];
    }
    return 0;
}

static int ld_rms_norm_f32(float *out, const float *in, const float *weight, int rows, int count,
                           float epsilon)
{
    for (int row = 0; row < rows; row++, in += count, out += count) {
        const float factor = 1 / sqrtf(ld_mean_square(in, count, 0) + epsilon);
        for (int i = 0; i < count; i++) out[i] = in[i] * factor * weight[i];
    }
    return 0;
}
