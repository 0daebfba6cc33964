/* The dot products that matrix products and convolutions share, and their scaling to a result. */

/* The quantization of a layer. Floats have none, and pass NULL. */
typedef struct {
    int in_offset, weight_offset; /* The negated zero points. */
    const int *multipliers, *shifts;
    int is_per_channel;
    int out_zero, low, high;
} ld_scaling;

static int ld_is_scaling_T(const ld_scaling *q, int channels)
{
    if (!LD_IS_VALID(q->multipliers) || !LD_IS_VALID(q->shifts)) return 0;
    for (int channel = 0; channel < (q->is_per_channel ? channels : 1); channel++) {
        if (!ld_is_scale(q->multipliers[channel], q->shifts[channel])) return 0;
        if (sizeof(T) == 2 && q->shifts[channel] > 15) return 0;
    }
    /* 16-bit data is symmetric. */
    const int least = sizeof(T) == 2 ? 0 : T_MIN, most = sizeof(T) == 2 ? 0 : T_MAX;
    return ld_within(-q->in_offset, least, most) && ld_within(-q->weight_offset, least, most) &&
           ld_within(q->out_zero, least, most) && ld_within(q->low, T_MIN, q->high) &&
           q->high <= T_MAX;
}

static int ld_is_scaling_f32(const ld_scaling *q, int channels)
{
    return q == NULL && channels > 0;
}

static ACCUM ld_dot_T_R(const T *in, const R *weight, int count, const ld_scaling *q)
{
    ACCUM sum = 0;
    for (int i = 0; i < count; i++) sum += (in[i] + q->in_offset) * (weight[i] + q->weight_offset);
    return sum;
}

static float ld_dot_f32_f32(const float *in, const float *weight, int count, const ld_scaling *q)
{
    float sum = 0;
    (void)q;
    for (int i = 0; i < count; i++) sum += in[i] * weight[i];
    return sum;
}

static T ld_finish_T(int sum, const ld_scaling *q, int channel)
{
    const int at = q->is_per_channel ? channel : 0;
    const long long scaled = ld_scale(sum, q->multipliers[at], q->shifts[at]);
    return (T)ld_clamp(scaled + q->out_zero, q->low, q->high);
}

static int16_t ld_finish_i16(long long sum, const ld_scaling *q, int channel)
{
    const int at = q->is_per_channel ? channel : 0;
    const long long scaled = ld_scale_48_bits(sum, q->multipliers[at], q->shifts[at]);
    return (int16_t)ld_clamp(scaled, q->low, q->high);
}

static float ld_finish_f32(float sum, const ld_scaling *q, int channel)
{
    (void)q, (void)channel;
    return sum;
}
