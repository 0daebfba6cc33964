/* nnlib's fixed-point arithmetic, which is TensorFlow Lite Micro's.
 *
 * A scale is multiplier * 2^(shift - 31). Define SINGLE_ROUNDING as 1 to match an nnlib that was
 * built so. Right shifts of negative numbers are assumed to be arithmetic. */

static long long ld_clamp(long long x, long long low, long long high)
{
    return x < low ? low : x > high ? high : x;
}

/* Returns x * 2^shift, saturated. */
static int ld_shift_up(int x, int shift)
{
    return (int)ld_clamp(x * (1LL << shift), INT32_MIN, INT32_MAX);
}

/* Returns x / 2^shift, with ties rounded away from zero. */
static int ld_shift_down(int x, int shift)
{
    return shift ? (int)((x + (1LL << (shift - 1)) - (x < 0)) >> shift) : x;
}

/* Returns a * b / 2^31, with ties rounded up. */
static int ld_high_product(int a, int b)
{
    return (int)ld_clamp(((long long)a * b + (1LL << 30)) >> 31, INT32_MIN, INT32_MAX);
}

static long long ld_scale(int x, int multiplier, int shift)
{
#if SINGLE_ROUNDING
    /* Only double rounding calls these. Naming them avoids a warning that they are unused. */
    (void)ld_shift_up, (void)ld_shift_down, (void)ld_high_product;
    return ((long long)x * multiplier + ((1LL << (31 - shift)) >> 1)) >> (31 - shift);
#else
    const int product = ld_high_product(ld_shift_up(x, shift > 0 ? shift : 0), multiplier);
    return ld_shift_down(product, shift < 0 ? -shift : 0);
#endif
}

/* Scales a 48-bit sum of 16-bit products, by a multiplier cut to 16 bits. It rounds only once. */
static long long ld_scale_48_bits(long long x, int multiplier, int shift)
{
    const int narrow = multiplier < 0x7FFF0000 ? (multiplier + (1 << 15)) >> 16 : 0x7FFF;
    return (x * narrow + ((1LL << (15 - shift)) >> 1)) >> (15 - shift);
}

static int ld_is_scale(int multiplier, int shift)
{
    return multiplier > 0 && ld_within(shift, -31, 31);
}
