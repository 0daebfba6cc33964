/* Passes that run after a kernel of nnlib, where that would not give PyTorch's result. */

/* Normalizes a long row again after nnlib's softmax, whose own sum loses digits. */
static int ld_divide_by_sum(float *row, int count)
{
    const float factor = 1 / ld_row_sum(row, count);
    for (int i = 0; i < count; i++) row[i] *= factor;
    return 0;
}

/* Runs after nnlib's max pool, which may lose a NaN, and writes NaN for each window that has one.
 * If the image has none, this only reads it once. */
static int ld_restore_pooled_nans(float *restrict out, const float *restrict in, LD_POOL_PARAMETERS)
{
    int nans = 0;
    for (int i = 0; i < height * width * channels; i++) nans += in[i] != in[i];
    for (int pixel = 0; nans && pixel < out_height * out_width; pixel++, out += channels) {
        const ld_extent ys = ld_extent_at(pixel / out_width, y_stride, top, kernel_height, height);
        const ld_extent xs = ld_extent_at(pixel % out_width, x_stride, left, kernel_width, width);
        for (int y = ys.start; y < ys.stop; y++) {
            for (int x = xs.start; x < xs.stop; x++) {
                const float *source = in + (y * width + x) * channels;
                for (int i = 0; i < channels; i++) out[i] = source[i] != source[i] ? NAN : out[i];
            }
        }
    }
    return 0;
}
