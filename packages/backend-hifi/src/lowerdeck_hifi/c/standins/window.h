/* The geometry of a convolution or a pool over one channels-last image. */

/* The bottom and right padding follow from the size of the result. */
typedef struct {
    int height, width, channels, kernel_height, kernel_width;
    int x_stride, y_stride, left, top, out_height, out_width;
} ld_window;

/* The window of a kernel whose arguments have the names of these fields. */
#define LD_WINDOW_OF_ARGUMENTS \
    {height, width, channels, kernel_height, kernel_width, \
     x_stride, y_stride, left, top, out_height, out_width}

static int ld_is_window(ld_window w)
{
    return w.channels > 0 && ld_within(w.kernel_height, 1, w.height) &&
           ld_within(w.kernel_width, 1, w.width) && w.x_stride > 0 && w.y_stride > 0 &&
           w.left >= 0 && w.top >= 0 && w.out_height > 0 && w.out_width > 0;
}

/* Returns the input offset that a kernel tap reads for an output pixel, or -1 in the padding. */
static int ld_tap_offset(const ld_window *w, int pixel, int tap)
{
    const int y = pixel / w->out_width * w->y_stride - w->top + tap / w->kernel_width;
    const int x = pixel % w->out_width * w->x_stride - w->left + tap % w->kernel_width;
    const int is_inside = 0 <= y && y < w->height && 0 <= x && x < w->width;
    return is_inside ? (y * w->width + x) * w->channels : -1;
}

static int ld_padded_size(int size, int before, int kernel, int stride, int out_size)
{
    return ld_larger(before + size, kernel + (out_size - 1) * stride);
}
