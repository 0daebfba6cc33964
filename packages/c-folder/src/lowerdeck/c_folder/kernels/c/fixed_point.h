/* The integer steps of quantized operators. Right shifts of negative numbers are assumed to be
 * arithmetic. */

/* Returns x / 2^shift, with ties rounded up. */
static inline long long ld_rounded_shift(long long x, int shift)
{
    return (x + ((1LL << shift) >> 1)) >> shift;
}

/* Multiplies by multiplier / 2^shift, and saturates. */
static int ld_rescale_T_R(R *out, const T *in, int count, int multiplier, int shift, int in_zero,
                          int out_zero)
{
    for (int i = 0; i < count; i++) {
        const long long product = ((long long)in[i] - in_zero) * multiplier;
        const long long x = ld_rounded_shift(product, shift) + out_zero;
        out[i] = (R)(x < R_MIN ? R_MIN : x > R_MAX ? R_MAX : x);
    }
    return 0;
}

/* Computes a function of an 8-bit number by looking it up among its 256 results. */
static int ld_table_T(T *out, const T *in, int count, const T *entries)
{
    for (int i = 0; i < count; i++) out[i] = entries[in[i] - T_MIN];
    return 0;
}

/* Interpolates between 513 entries. The result has 7 more bits than they do. */
static int ld_table_i16(int *out, const int16_t *in, int count, const int16_t *entries)
{
    for (int i = 0; i < count; i++) {
        const int position = in[i] + 32768, below = entries[position >> 7];
        out[i] = below * 128 + (entries[(position >> 7) + 1] - below) * (position & 127);
    }
    return 0;
}

static int ld_leading_zeros_i32(int *out, const int *in, int count)
{
    for (int i = 0; i < count; i++) {
        int zeros = 32;
        for (uint32_t rest = (uint32_t)in[i]; rest; rest >>= 1) zeros--;
        out[i] = zeros;
    }
    return 0;
}

static int ld_shift_left_i32(int *out, LD_PAIR_PARAMETERS(int))
{
    LD_FOR_PAIRS(int, (int)((uint32_t)a << (b & 31)));
}

static int ld_shift_right_i32(int *out, LD_PAIR_PARAMETERS(int))
{
    LD_FOR_PAIRS(int, (int)ld_rounded_shift(a, b & 31));
}

static int ld_mul_shift_i32(int *out, LD_PAIR_PARAMETERS(int), int shift)
{
    LD_FOR_PAIRS(int, (int)ld_rounded_shift((long long)a * b, shift));
}
