/* Stand-ins for nnlib's kernels of one tensor of floats, and for its clamps. */

/* The body of a kernel whose arguments are out, in and count. `result` is an expression in x. */
#define LD_MAP_FLOATS(result) \
    LD_REQUIRE(count > 0 && LD_MAY_WRITE(out, count, in, count)); \
    for (int i = 0; i < count; i++) { \
        const float x = in[i]; \
        out[i] = result; \
    } \
    return 0

static int xa_nn_vec_activation_min_max_f32_f32(
    float *out, const float *in, float low, float high, int count)
{
    LD_REQUIRE(low <= high);
    /* The core's instructions may lose a NaN, so this stand-in always loses it. */
    LD_MAP_FLOATS(x > high ? high : x > low ? x : low);
}

static int ld_limit_T(T *out, const T *in, int low, int high, int count)
{
    LD_REQUIRE(count > 0 && LD_MAY_WRITE(out, count, in, count));
    LD_REQUIRE(ld_within(low, T_MIN, high) && high <= T_MAX);
    for (int i = 0; i < count; i++) out[i] = (T)ld_clamp(in[i], low, high);
    return 0;
}

static int xa_nn_vec_activation_min_max_8_8(
    int8_t *out, const int8_t *in, int low, int high, int count)
{
    return ld_limit_i8(out, in, low, high, count);
}

static int xa_nn_vec_activation_min_max_asym8u_asym8u(
    uint8_t *out, const uint8_t *in, int low, int high, int count)
{
    return ld_limit_u8(out, in, low, high, count);
}

static int xa_nn_vec_activation_min_max_16_16(
    int16_t *out, const int16_t *in, int low, int high, int count)
{
    return ld_limit_i16(out, in, low, high, count);
}

static int xa_nn_elm_abs_f32_f32(float *out, const float *in, int count)
{
    LD_MAP_FLOATS(fabsf(x));
}

static int xa_nn_elm_neg_f32_f32(float *out, const float *in, int count)
{
    LD_MAP_FLOATS(-x);
}

static int xa_nn_elm_sqrt_f32_f32(float *out, const float *in, int count)
{
    LD_MAP_FLOATS(sqrtf(x));
}

static int xa_nn_elm_rsqrt_f32_f32(float *out, const float *in, int count)
{
    LD_MAP_FLOATS(1 / sqrtf(x));
}

static int xa_nn_elm_logn_f32_f32(float *out, const float *in, int count)
{
    LD_REQUIRE(out != in);
    LD_MAP_FLOATS(logf(x));
}

static int xa_nn_elm_sine_f32_f32(float *out, const float *in, int count)
{
    LD_REQUIRE(out != in);
    LD_MAP_FLOATS(sinf(x));
}

static int xa_nn_elm_cosine_f32_f32(float *out, const float *in, int count)
{
    LD_REQUIRE(out != in);
    LD_MAP_FLOATS(cosf(x));
}

static int xa_nn_elm_floor_f32_f32(float *out, const float *in, int count)
{
    LD_MAP_FLOATS(floorf(x));
}

static int xa_nn_elm_ceil_f32_f32(float *out, const float *in, int count)
{
    LD_MAP_FLOATS(ceilf(x));
}

static int xa_nn_elm_round_f32_f32(float *out, const float *in, int count)
{
    LD_MAP_FLOATS(rintf(x));
}

static int xa_nn_vec_sigmoid_f32_f32(float *out, const float *in, int count)
{
    LD_REQUIRE(out != in);
    LD_MAP_FLOATS(1 / (1 + expf(-x)));
}

static int xa_nn_vec_tanh_f32_f32(float *out, const float *in, int count)
{
    LD_REQUIRE(out != in);
    LD_MAP_FLOATS(tanhf(x));
}
