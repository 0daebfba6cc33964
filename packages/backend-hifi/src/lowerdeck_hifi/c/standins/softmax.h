/* Stand-ins for nnlib's softmax of one row. Qm.n is fixed point with n bits of fraction. */

static int xa_nn_vec_softmax_f32_f32(float *out, const float *in, int count)
{
    LD_REQUIRE(count > 0 && LD_ARE_APART(out, count, in, count));
    float peak = in[0], sum = 0;
    for (int i = 1; i < count; i++) peak = in[i] > peak ? in[i] : peak;
    for (int i = 0; i < count; i++) sum += out[i] = expf(in[i] - peak);
    for (int i = 0; i < count; i++) out[i] /= sum;
    return 0;
}

/* Returns the exponential of a Q5.26 number that is at most 0, in Q0.31. */
static int ld_fixed_exp(int x)
{
    /* exp(-1/4), exp(-1/2), and so on to exp(-16). */
    static const int factors[] = {
        1672461947, 1302514674, 790015084, 290630308, 39332535, 720401, 242};
    const int quarter = 1 << 24, exp_of_minus_eighth = 1895147668, third = 715827883;
    if (x == 0) return INT32_MAX;

    /* A series around -1/8 covers the last quarter, and each further bit is one factor. */
    const int fraction = (x & (quarter - 1)) - quarter, d = fraction * 32 + (1 << 28);
    const int d2 = ld_high_product(d, d), d3 = ld_high_product(d2, d), d4 = ld_high_product(d2, d2);
    const int tail = ld_shift_down(ld_high_product(ld_shift_down(d4, 2) + d3, third) + d2, 1);
    int result = exp_of_minus_eighth + ld_high_product(exp_of_minus_eighth, d + tail);
    for (int bit = 0; bit < 7; bit++) {
        if ((fraction - x) & (quarter << bit)) result = ld_high_product(result, factors[bit]);
    }
    return result;
}

/* Returns 1 / (2x) for a Q0.31 number x from 1/2 to 1, by three Newton steps in Q2.29. */
static int ld_fixed_reciprocal(int x)
{
    int guess = 1515870810 + ld_high_product(x, -1010580540); /* 48/17 - 32/17 x */
    for (int step = 0; step < 3; step++) {
        guess += ld_shift_up(ld_high_product(guess, (1 << 29) - ld_high_product(x, guess)), 2);
    }
    return ld_shift_up(guess, 1);
}

static int get_softmax_scratch_size(int in_precision, int out_precision, int count)
{
    LD_REQUIRE(in_precision == -4 && out_precision == 16);
    return 4 * count + 16;
}

/* The result has a scale of 2^-16 and a zero point of -32768. */
static int xa_nn_vec_softmax_asym8s_16(
    int16_t *out, const int8_t *in, int least_difference, int left_shift, int multiplier, int count,
    void *scratch)
{
    LD_REQUIRE(count > 0 && LD_ARE_APART(out, count, in, count));
    LD_REQUIRE(ld_within(left_shift, 0, 31) && multiplier >= 0);
    /* HiFi 5 misreads a row that is not aligned, and keeps 16 bits of the least difference. */
    LD_REQUIRE(ld_is_aligned(in, 8) && ld_within(least_difference, INT16_MIN, 0));
    LD_REQUIRE(ld_fill_scratch(scratch, get_softmax_scratch_size(-4, 16, count)));
    int *powers = scratch, peak = INT8_MIN, headroom = 0;
    long long sum = 0; /* Q12.19 */
    for (int i = 0; i < count; i++) peak = ld_larger(peak, in[i]);
    for (int i = 0; i < count; i++) {
        const int exponent = ld_high_product(ld_shift_up(in[i] - peak, left_shift), multiplier);
        powers[i] = in[i] - peak >= least_difference ? ld_fixed_exp(exponent) : 0;
        sum += ld_shift_down(powers[i], 12);
    }
    LD_REQUIRE(sum <= INT32_MAX);
    while (sum << headroom <= INT32_MAX) headroom++;
    const int reciprocal = ld_fixed_reciprocal((int)(sum << (headroom - 1)));
    for (int i = 0; i < count; i++) {
        const int share = ld_shift_down(ld_high_product(reciprocal, powers[i]), 27 - headroom);
        out[i] = (int16_t)ld_clamp(share + INT16_MIN, INT16_MIN, INT16_MAX);
    }
    return 0;
}
