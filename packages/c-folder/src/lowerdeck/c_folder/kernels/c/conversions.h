/* Conversions between floats and quantized integers. */

/* Multiplies by the reciprocal of the scale, rounds ties to even and saturates. NaN counts as 0. */
static int ld_quantize_T(T *restrict out, const float *restrict in, int count, float reciprocal,
                         int zero_point, int least, int most)
{
    const float low = (float)(least - zero_point), high = (float)(most - zero_point);
    for (int i = 0; i < count; i++) {
        const float steps = in[i] == in[i] ? in[i] * reciprocal : 0.0f;
        const float held = steps < low ? low : steps > high ? high : steps;
        out[i] = (T)((int)nearbyintf(held) + zero_point);
    }
    return 0;
}

static int ld_dequantize_T(float *restrict out, const T *restrict in, int count, float scale,
                           int zero_point)
{
    for (int i = 0; i < count; i++) out[i] = (float)(in[i] - zero_point) * scale;
    return 0;
}
