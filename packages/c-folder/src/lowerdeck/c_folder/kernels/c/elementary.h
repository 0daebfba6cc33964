/* Exponentials and logarithms of one float. They have no branches and call nothing, so that a
 * compiler can vectorize the loops around them, which it cannot do around the C library's. */

static inline float ld_float_from_bits(uint32_t bits)
{
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

static inline uint32_t ld_bits_of_float(float x)
{
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

static inline float ld_power_of_two(int exponent)
{
    return ld_float_from_bits((uint32_t)(exponent + 127) << 23);
}

/* Returns e^x, within 2 units in the last place. */
static inline float ld_exp(float x)
{
    /* Beyond these limits e^x is 0 or infinite. NaN is clamped too, and restored later. */
    const float above = x > -104.0f ? x : -104.0f, held = above < 89.0f ? above : 89.0f;
    const int n = (int)(held * 1.44269504f + 200.5f) - 200;
    /* ln 2 is split in two parts, so that the first times n is exact. */
    const float r = held - (float)n * 0.693359375f + (float)n * 2.12194440e-4f;
    const float tail = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
    const float series = 1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * tail)));
    /* 2^n is applied as two factors, since it may itself be out of a float's range. */
    const float result = series * ld_power_of_two(n / 2) * ld_power_of_two(n - n / 2);
    return x == x ? result : x;
}

/* Returns the natural logarithm of x, which must not be negative. */
static inline float ld_log(float x)
{
    const int is_subnormal = x < FLT_MIN;
    /* The offset centres the mantissa on 1, between sqrt(1/2) and sqrt(2). */
    const uint32_t bits = ld_bits_of_float(x * (is_subnormal ? 0x1p23f : 1.0f)) + 0x004AFB0Du;
    const int exponent = (int)(bits >> 23) - (is_subnormal ? 150 : 127);
    const float mantissa = ld_float_from_bits((bits & 0x007FFFFFu) + 0x3F3504F3u);
    const float s = (mantissa - 1) / (mantissa + 1), z = s * s;
    const float series = 2 + z * (2.0f / 3 + z * (2.0f / 5 + z * (2.0f / 7 + z * (2.0f / 9))));
    const float result = (float)exponent * 0.693147181f + s * series;
    const float unless_zero = x <= FLT_MAX ? result : x;
    return x == 0 ? -INFINITY : unless_zero;
}

/* Returns 1 - erf(x) for x >= 0, within 1.5e-7, by Abramowitz and Stegun's formula 7.1.26. */
static inline float ld_erf_complement(float x)
{
    const float t = 1 / (1 + 0.3275911f * x);
    const float tail = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
    return t * (0.254829592f + t * (-0.284496736f + t * tail)) * ld_exp(-x * x);
}

static inline float ld_erf(float x)
{
    /* Near zero the subtraction would lose every digit, so a series is used there. */
    const float z = x * x, tail = 1.0f / 10 - z * (1.0f / 42 - z * (1.0f / 216 - z / 1320));
    const float near = 1.12837917f * x * (1 - z * (1.0f / 3 - z * tail));
    const float far = copysignf(1 - ld_erf_complement(fabsf(x)), x);
    return z < 0.25f ? near : far;
}

/* Returns x^y like powf, to a relative error of 2e-7 times the larger of 1 and |y ln x|. */
static inline float ld_pow(float x, float y)
{
    /* From 2^24 on, every float is whole and even. */
    const float small = fabsf(y) < 0x1p24f ? y : 0.0f, size = fabsf(x);
    const int whole = (int)small;
    const float fraction = small - (float)whole;
    /* 1 to any power is 1, and so is -1 to an infinite one, and anything to the power 0. */
    const float product = y * ld_log(size), of_minus_one = y == y ? 0.0f : y;
    const float of_one = x == 1 ? 0.0f : of_minus_one, unless_zero = size == 1 ? of_one : product;
    const float magnitude = ld_exp(y == 0 ? 0.0f : unless_zero);
    const uint32_t sign = ld_bits_of_float(x) & (uint32_t)whole << 31;
    const float of_whole = ld_float_from_bits(ld_bits_of_float(magnitude) | sign);
    const float of_negative = size <= FLT_MAX ? NAN : magnitude;
    const float of_fraction = x < 0 ? of_negative : magnitude;
    return fraction == 0 ? of_whole : of_fraction;
}
