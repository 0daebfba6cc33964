/* Matrix products and convolutions of floats. */

static inline float ld_dot(const float *left, const float *right, int right_step, int count)
{
    float sum = 0;
    for (int i = 0; i < count; i++) sum += left[i] * right[i * right_step];
    return sum;
}

/* Multiplies [rows, depth] by a matrix with the given steps along its depth and along its columns.
 * The bias has one element for each column, or is NULL. */
static int ld_matmul_f32(float *restrict out, const float *left, const float *right,
                         const float *bias, int rows, int depth, int columns, int depth_step,
                         int column_step)
{
    for (int row = 0; row < rows; row++, left += depth) {
        for (int column = 0; column < columns; column++) {
            const float sum = ld_dot(left, right + column * column_step, depth_step, depth);
            *out++ = bias ? sum + bias[column] : sum;
        }
    }
    return 0;
}

/* Convolves one channels-last image. The weights are [outputs, height, width, inputs per group]. */
static int ld_conv_f32(float *restrict out, const float *in, const float *weights,
                       const float *bias, LD_POOL_PARAMETERS, int x_dilation, int y_dilation,
                       int outputs, int groups)
{
    const int depth = channels / groups, per_group = outputs / groups;
    const int filter_size = kernel_height * kernel_width * depth;
    for (int pixel = 0; pixel < out_height * out_width; pixel++, out += outputs) {
        memcpy(out, bias, (size_t)outputs * sizeof *out);
        for (int tap = 0; tap < kernel_height * kernel_width; tap++) {
            const int y = pixel / out_width * y_stride - top + tap / kernel_width * y_dilation;
            const int x = pixel % out_width * x_stride - left + tap % kernel_width * x_dilation;
            if (y < 0 || y >= height || x < 0 || x >= width) continue;
            const float *source = in + (y * width + x) * channels, *taps = weights + tap * depth;
            for (int i = 0; i < outputs; i++) {
                out[i] += ld_dot(source + i / per_group * depth, taps + i * filter_size, 1, depth);
            }
        }
    }
    return 0;
}
