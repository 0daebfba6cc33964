/* nnlib's fixed-point arithmetic, which is TensorFlow Lite Micro's.
 *
 * A scale is multiplier * 2^(shift - 31). Define SINGLE_ROUNDING as 1 to match an nnlib that was
 * built so. Right shifts of negative numbers are taken to be arithmetic. */

static long long ld_clamp(long long x, long long low, long long high)
{
    return x < low ? low : x > high ? high : x;
}

/* x * 2^shift, saturated. */
static int ld_shift_up(int x, int shift)
{
    return (int)ld_clamp(x * (1LL << shift), INT32_MIN, INT32_MAX);
}

/* x / 2^shift, with ties away from zero. */
static int ld_shift_down(int x, int shift)
{
    return shift ? (int)((x + (1LL << (shift - 1)) - (x < 0)) >> shift) : x;
}

/* a * b / 2^31, with ties up. */
static int ld_high_product(int a, int b)
{
    return (int)ld_clamp(((long long)a * b + (1LL << 30)) >> 31, INT32_MIN, INT32_MAX);
}

static long long ld_scale(int x, int multiplier, int shift)
{
#if SINGLE_ROUNDING
    /* The two steps that the other mode rounds in are not needed. */
    (void)ld_shift_up, (void)ld_shift_down, (void)ld_high_product;
    return ((long long)x * multiplier + ((1LL << (31 - shift)) >> 1)) >> (31 - shift);
#else
    const int product = ld_high_product(ld_shift_up(x, shift > 0 ? shift : 0), multiplier);
    return ld_shift_down(product, shift < 0 ? -shift : 0);
#endif
}

/* Sums of 16-bit products have 48 bits, so the multiplier is cut to 16. Both modes round once. */
static long long ld_scale_wide(long long x, int multiplier, int shift)
{
    const int narrow = multiplier < 0x7FFF0000 ? (multiplier + (1 << 15)) >> 16 : 0x7FFF;
    return (x * narrow + ((1LL << (15 - shift)) >> 1)) >> (15 - shift);
}

static int ld_is_scale(int multiplier, int shift)
{
    return multiplier > 0 && ld_within(shift, -31, 31);
}
