/* Positions of extremes along the middle axis of [rows, count, width]. Of equal elements the first
 * wins, and NaN counts as the largest, as in PyTorch. */

static int ld_exceeds_T(T a, T b)
{
    return a > b || (isnan((float)a) && !isnan((float)b));
}

static int ld_argmax_T(long long *out, const T *in, int rows, int count, int width)
{
    for (int i = 0; i < rows * width; i++) {
        const T *line = in + i / width * count * width + i % width;
        int best = 0;
        for (int at = 1; at < count; at++) {
            if (ld_exceeds_T(line[at * width], line[best * width])) best = at;
        }
        out[i] = best;
    }
    return 0;
}

/* For the minimum, NaN counts as the smallest. */
static int ld_argmin_T(long long *out, const T *in, int rows, int count, int width)
{
    for (int i = 0; i < rows * width; i++) {
        const T *line = in + i / width * count * width + i % width;
        int best = 0;
        for (int at = 1; at < count; at++) {
            const T x = line[at * width], least = line[best * width];
            if (x < least || (isnan((float)x) && !isnan((float)least))) best = at;
        }
        out[i] = best;
    }
    return 0;
}

/* Writes the positions of each row's first `kept` elements in sorted order. An insertion sort
 * needs no scratch, and is close to linear for the few that are usually kept. */
static int ld_rank_T(long long *out, const T *in, int rows, int count, int kept, int is_descending)
{
    for (int row = 0; row < rows; row++, in += count, out += kept) {
        for (int at = 0; at < count; at++) {
            int place = at < kept ? at : kept;
            for (; place > 0; place--) {
                const T x = in[at], ahead = in[out[place - 1]];
                if (!ld_exceeds_T(is_descending ? x : ahead, is_descending ? ahead : x)) break;
                if (place < kept) out[place] = out[place - 1];
            }
            if (place < kept) out[place] = at;
        }
    }
    return 0;
}
