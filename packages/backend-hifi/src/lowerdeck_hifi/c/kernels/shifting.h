/* Delay lines, which hold a streaming model's latest frames. */

/* Drops the first `fresh` bytes of each row, and appends as many from `in`, in place. */
static int ld_shift_in(int8_t *line, const int8_t *in, int rows, int bytes, int fresh)
{
    memmove(line, line + fresh, (size_t)(rows * bytes - fresh));
    for (int row = 1; row <= rows; row++, in += fresh) {
        memcpy(line + row * bytes - fresh, in, (size_t)fresh);
    }
    return 0;
}

/* Advances positions in a ring buffer by a step, which is less than its size. */
static int ld_advance(int *out, const int *in, int count, int step, int size)
{
    for (int i = 0; i < count; i++) out[i] = in[i] + (in[i] + step < size ? step : step - size);
    return 0;
}
