/* Comparisons, minimum and maximum of two operands. The last two keep a NaN, as in PyTorch. */

static int ld_minimum_T(T *out, LD_PAIR_PARAMETERS(T))
{
    LD_FOR_PAIRS(T, (a < b) | (a != a) ? a : b);
}

static int ld_maximum_T(T *out, LD_PAIR_PARAMETERS(T))
{
    LD_FOR_PAIRS(T, (a > b) | (a != a) ? a : b);
}

static int ld_equal_T(int8_t *out, LD_PAIR_PARAMETERS(T))
{
    LD_FOR_PAIRS(T, a == b);
}

static int ld_not_equal_T(int8_t *out, LD_PAIR_PARAMETERS(T))
{
    LD_FOR_PAIRS(T, a != b);
}

static int ld_less_T(int8_t *out, LD_PAIR_PARAMETERS(T))
{
    LD_FOR_PAIRS(T, a < b);
}

static int ld_less_equal_T(int8_t *out, LD_PAIR_PARAMETERS(T))
{
    LD_FOR_PAIRS(T, a <= b);
}
