/* Stand-ins for nnlib's conversions. These take zero points as they are, not negated. */

/* nnlib multiplies by the scale's reciprocal, and rounds ties away from zero. PyTorch divides, and
 * rounds ties to even. */
static int ld_quantize_T(T *out, const float *in, float scale, int zero, int count)
{
    LD_REQUIRE(count > 0 && LD_ARE_APART(out, count, in, count));
    LD_REQUIRE(scale != 0 && isfinite(scale) && ld_within(zero, T_MIN, T_MAX));
    const float reciprocal = 1 / scale;
    for (int i = 0; i < count; i++) {
        const float steps = roundf(in[i] * reciprocal);
        const float held = steps > 1e5f ? 1e5f : steps < -1e5f ? -1e5f : steps;
        out[i] = (T)ld_clamp((held == held ? (int)held : 0) + zero, T_MIN, T_MAX);
    }
    return 0;
}

static int ld_dequantize_T(float *out, const T *in, int zero, float scale, int count)
{
    LD_REQUIRE(count > 0 && LD_ARE_APART(out, count, in, count) && ld_within(zero, T_MIN, T_MAX));
    for (int i = 0; i < count; i++) out[i] = (float)(in[i] - zero) * scale;
    return 0;
}

static int ld_requantize_T_R(R *out, const T *in, int in_zero, int out_zero, int shift,
                             int multiplier, int count)
{
    LD_REQUIRE(count > 0 && LD_ARE_APART(out, count, in, count) && ld_is_scale(multiplier, shift));
    LD_REQUIRE(ld_within(in_zero, T_MIN, T_MAX) && ld_within(out_zero, R_MIN, R_MAX));
    for (int i = 0; i < count; i++) {
        out[i] = (R)ld_clamp(ld_scale(in[i] - in_zero, multiplier, shift) + out_zero, R_MIN, R_MAX);
    }
    return 0;
}

static int xa_nn_elm_quantize_f32_asym8s(
    int8_t *out, const float *in, float scale, int zero, int count)
{
    return ld_quantize_i8(out, in, scale, zero, count);
}

static int xa_nn_elm_dequantize_asym8s_f32(
    float *out, const int8_t *in, int zero, float scale, int count)
{
    return ld_dequantize_i8(out, in, zero, scale, count);
}

static int xa_nn_elm_quantize_f32_asym8u(
    uint8_t *out, const float *in, float scale, int zero, int count)
{
    return ld_quantize_u8(out, in, scale, zero, count);
}

static int xa_nn_elm_dequantize_asym8u_f32(
    float *out, const uint8_t *in, int zero, float scale, int count)
{
    return ld_dequantize_u8(out, in, zero, scale, count);
}

static int xa_nn_elm_quantize_f32_asym16s(
    int16_t *out, const float *in, float scale, int zero, int count)
{
    return ld_quantize_i16(out, in, scale, zero, count);
}

static int xa_nn_elm_dequantize_asym16s_f32(
    float *out, const int16_t *in, int zero, float scale, int count)
{
    return ld_dequantize_i16(out, in, zero, scale, count);
}

static int xa_nn_elm_requantize_asym8s_asym8s(
    int8_t *out, const int8_t *in, int in_zero, int out_zero, int shift, int multiplier, int count)
{
    return ld_requantize_i8_i8(out, in, in_zero, out_zero, shift, multiplier, count);
}

static int xa_nn_elm_requantize_asym8s_asym8u(
    uint8_t *out, const int8_t *in, int in_zero, int out_zero, int shift, int multiplier, int count)
{
    return ld_requantize_i8_u8(out, in, in_zero, out_zero, shift, multiplier, count);
}

static int xa_nn_elm_requantize_asym8s_asym16s(
    int16_t *out, const int8_t *in, int in_zero, int out_zero, int shift, int multiplier, int count)
{
    return ld_requantize_i8_i16(out, in, in_zero, out_zero, shift, multiplier, count);
}

static int xa_nn_elm_requantize_asym8u_asym8s(
    int8_t *out, const uint8_t *in, int in_zero, int out_zero, int shift, int multiplier, int count)
{
    return ld_requantize_u8_i8(out, in, in_zero, out_zero, shift, multiplier, count);
}

static int xa_nn_elm_requantize_asym16s_asym8s(
    int8_t *out, const int16_t *in, int in_zero, int out_zero, int shift, int multiplier, int count)
{
    return ld_requantize_i16_i8(out, in, in_zero, out_zero, shift, multiplier, count);
}

static int xa_nn_elm_requantize_asym16s_asym16s(
    int16_t *out, const int16_t *in, int in_zero, int out_zero, int shift, int multiplier,
    int count)
{
    return ld_requantize_i16_i16(out, in, in_zero, out_zero, shift, multiplier, count);
}
