/* Functions of one float. Each may overwrite its input. */

static int ld_exp_f32(float *out, const float *in, int count)
{
    for (int i = 0; i < count; i++) out[i] = ld_exp(in[i]);
    return 0;
}

static int ld_neg_f32(float *out, const float *in, int count)
{
    for (int i = 0; i < count; i++) out[i] = -in[i];
    return 0;
}

static int ld_sigmoid_f32(float *out, const float *in, int count)
{
    for (int i = 0; i < count; i++) out[i] = 1 / (1 + ld_exp(-in[i]));
    return 0;
}

static int ld_erf_f32(float *out, const float *in, int count)
{
    for (int i = 0; i < count; i++) out[i] = ld_erf(in[i]);
    return 0;
}

static int ld_gelu_f32(float *out, const float *in, int count)
{
    for (int i = 0; i < count; i++) {
        const float x = in[i], tail = 0.5f * ld_erf_complement(fabsf(x) * 0.707106781f);
        const float rest = 1 - tail;
        out[i] = x * (x < 0 ? tail : rest);
    }
    return 0;
}

/* Computes 1 / sqrt(x). It is exact for a perfect square. */
static int ld_rsqrt_f32(float *out, const float *in, int count)
{
    for (int i = 0; i < count; i++) out[i] = 1 / sqrtf(in[i]);
    return 0;
}

/* Clamps to [low, high]. A NaN stays a NaN. */
static int ld_clamp_f32(float *out, const float *in, int count, float low, float high)
{
    for (int i = 0; i < count; i++) {
        const float raised = in[i] < low ? low : in[i];
        out[i] = raised > high ? high : raised;
    }
    return 0;
}

/* Applies a function of the C library to each element. */
static int ld_map_f32(float *out, const float *in, int count, float (*function)(float))
{
    for (int i = 0; i < count; i++) out[i] = function(in[i]);
    return 0;
}
