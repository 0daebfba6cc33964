/* Arithmetic on two floats. */

static int ld_add_f32(float *out, LD_PAIR_PARAMETERS(float))
{
    LD_FOR_PAIRS(float, a + b);
}

static int ld_sub_f32(float *out, LD_PAIR_PARAMETERS(float))
{
    LD_FOR_PAIRS(float, a - b);
}

static int ld_mul_f32(float *out, LD_PAIR_PARAMETERS(float))
{
    LD_FOR_PAIRS(float, a * b);
}

static int ld_div_f32(float *out, LD_PAIR_PARAMETERS(float))
{
    LD_FOR_PAIRS(float, a / b);
}

static int ld_prelu_f32(float *out, LD_PAIR_PARAMETERS(float))
{
    LD_FOR_PAIRS(float, a * (a > 0 ? 1.0f : b));
}

/* Returns whether a power lies within ld_pow's error of a whole number, or of a float with
 * only 8 significant bits. */
static inline int ld_may_be_exact(float power)
{
    const float size = fabsf(power), held = size < 0x1p24f ? size : 0x1p24f;
    const int is_whole = fabsf(held - (float)(int)(held + 0.5f)) <= held * 1e-5f;
    return is_whole | (((ld_bits_of_float(power) + 256) & 0xFFFF) < 512);
}

/* ld_pow vectorizes, but may give 99.99999 for 10^2, which a later floor would make 99. So the C
 * library redoes each power that may be exact. Results are buffered, as `out` may be an operand. */
static int ld_pow_f32(float *out, LD_PAIR_PARAMETERS(float))
{
    for (int first = 0; first < count; first += LD_LANES) {
        const int lanes = count - first < LD_LANES ? count - first : LD_LANES;
        const float *a = left + first * left_step, *b = right + first * right_step;
        float powers[LD_LANES];
        for (int i = 0; i < lanes; i++) powers[i] = ld_pow(a[i * left_step], b[i * right_step]);
        for (int i = 0; i < lanes; i++) {
            const int is_redone = ld_may_be_exact(powers[i]);
            out[first + i] = is_redone ? powf(a[i * left_step], b[i * right_step]) : powers[i];
        }
    }
    return 0;
}

/* Converts a remainder of either sign to the one that has the divisor's sign. */
static inline float ld_with_sign_of_divisor(float rest, float divisor)
{
    return rest + ((rest != 0) & ((rest < 0) != (divisor < 0)) ? divisor : 0.0f);
}

/* Returns the remainder of a / b. It is exact if the quotient has at most 12 bits, since the
 * quotient's products with both halves of b are then exact. */
static inline float ld_short_remainder(float a, float b)
{
    const float quotient = (float)(int)(a / b);
    const float high = ld_float_from_bits(ld_bits_of_float(b) & 0xFFFFF000u);
    return ld_with_sign_of_divisor(a - quotient * high - quotient * (b - high), b);
}

/* Computes PyTorch's remainder. The formula a - floor(a / b) * b would be wrong for 1 % 0.1, for
 * 1e8 % 3 and for an infinite divisor. */
static int ld_remainder_f32(float *out, LD_PAIR_PARAMETERS(float))
{
    int long_quotients = 0;
    for (int i = 0; i < count; i++) {
        const float a = fabsf(left[i * left_step]), b = fabsf(right[i * right_step]);
        long_quotients += !((a < 4095 * b) & (b > 1e-30f) & (b < 1e30f));
    }
    if (long_quotients) {
        LD_FOR_PAIRS(float, ld_with_sign_of_divisor(fmodf(a, b), b));
    }
    LD_FOR_PAIRS(float, ld_short_remainder(a, b));
}

static float ld_floor_quotient(float a, float b)
{
    if (b == 0) return a / b;
    /* With the remainder taken off first, rounding cannot carry the quotient to the next number. */
    const float rest = fmodf(a, b);
    return rintf((a - rest) / b - (rest != 0 && (rest < 0) != (b < 0) ? 1.0f : 0.0f));
}

static int ld_floor_div_f32(float *out, LD_PAIR_PARAMETERS(float))
{
    LD_FOR_PAIRS(float, ld_floor_quotient(a, b));
}

/* Applies a function of the C library to each pair of elements. */
static int ld_map_pairs_f32(float *out, LD_PAIR_PARAMETERS(float), float (*function)(float, float))
{
    LD_FOR_PAIRS(float, function(a, b));
}
