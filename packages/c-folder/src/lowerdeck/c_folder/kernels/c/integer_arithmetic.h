/* Arithmetic on unquantized integers. It is done unsigned, to wrap around as PyTorch's does. */

/* Returns a / b, rounded towards zero. C's own division overflows on the most negative a / -1. */
static T ld_quotient_T(T a, T b)
{
    return T_MIN < 0 && b == (T)-1 ? (T)(0 - (uint64_t)a) : (T)(a / b);
}

static T ld_truncated_remainder_T(T a, T b)
{
    return (T)((uint64_t)a - (uint64_t)ld_quotient_T(a, b) * (uint64_t)b);
}

/* Returns whether the quotient, rounded towards zero, lies above the exact one. */
static int ld_was_rounded_up_T(T a, T b)
{
    return ld_truncated_remainder_T(a, b) != 0 && (a > 0) != (b > 0);
}

static int ld_has_zero_T(const T *x, int step, int count)
{
    for (int i = 0; i < count; i++) {
        if (x[i * step] == 0) return 1;
    }
    return 0;
}

/* Returns base^exponent. A negative exponent gives 0, unless the base is 1 or -1. */
static T ld_power_T(T base, long long exponent)
{
    uint64_t result = 1, square = (uint64_t)base;
    if (exponent < 0) return square * square != 1 ? 0 : exponent % 2 ? base : 1;
    for (; exponent; exponent >>= 1, square *= square) result *= exponent & 1 ? square : 1;
    return (T)result;
}

static int ld_add_T(T *out, LD_PAIR_PARAMETERS(T))
{
    LD_FOR_PAIRS(T, (T)((uint64_t)a + (uint64_t)b));
}

static int ld_sub_T(T *out, LD_PAIR_PARAMETERS(T))
{
    LD_FOR_PAIRS(T, (T)((uint64_t)a - (uint64_t)b));
}

static int ld_mul_T(T *out, LD_PAIR_PARAMETERS(T))
{
    LD_FOR_PAIRS(T, (T)((uint64_t)a * (uint64_t)b));
}

static int ld_pow_T(T *out, LD_PAIR_PARAMETERS(T))
{
    LD_FOR_PAIRS(T, ld_power_T(a, b));
}

static int ld_bitwise_and_T(T *out, LD_PAIR_PARAMETERS(T))
{
    LD_FOR_PAIRS(T, a & b);
}

static int ld_bitwise_or_T(T *out, LD_PAIR_PARAMETERS(T))
{
    LD_FOR_PAIRS(T, a | b);
}

static int ld_bitwise_xor_T(T *out, LD_PAIR_PARAMETERS(T))
{
    LD_FOR_PAIRS(T, a ^ b);
}

static int ld_bitwise_left_shift_T(T *out, LD_PAIR_PARAMETERS(T))
{
    LD_FOR_PAIRS(T, (uint64_t)b < 8 * sizeof a ? (T)((uint64_t)a << b) : 0);
}

static int ld_bitwise_right_shift_T(T *out, LD_PAIR_PARAMETERS(T))
{
    LD_FOR_PAIRS(T, (T)((long long)a >> ((uint64_t)b < 63 ? b : 63)));
}

static int ld_floor_div_T(T *out, LD_PAIR_PARAMETERS(T))
{
    if (ld_has_zero_T(right, right_step, count)) return -1;
    LD_FOR_PAIRS(T, (T)(ld_quotient_T(a, b) - ld_was_rounded_up_T(a, b)));
}

static int ld_remainder_T(T *out, LD_PAIR_PARAMETERS(T))
{
    if (ld_has_zero_T(right, right_step, count)) return -1;
    LD_FOR_PAIRS(T, (T)(ld_truncated_remainder_T(a, b) + (ld_was_rounded_up_T(a, b) ? b : 0)));
}

static int ld_trunc_div_T(T *out, LD_PAIR_PARAMETERS(T))
{
    if (ld_has_zero_T(right, right_step, count)) return -1;
    LD_FOR_PAIRS(T, ld_quotient_T(a, b));
}

static int ld_fmod_T(T *out, LD_PAIR_PARAMETERS(T))
{
    if (ld_has_zero_T(right, right_step, count)) return -1;
    LD_FOR_PAIRS(T, ld_truncated_remainder_T(a, b));
}
