/* Choices, copies, lookups and casts. An index out of range is an error, and writes nothing. */

static int ld_where_T(T *out, const int8_t *condition, int condition_step, LD_PAIR_PARAMETERS(T))
{
    LD_FOR_PAIRS(T, condition[i * condition_step] ? a : b);
}

/* Fails unless every element of the condition is true. */
static int ld_require_all(const int8_t *condition, int count)
{
    for (int i = 0; i < count; i++) {
        if (!condition[i]) return -1;
    }
    return 0;
}

/* Copies evenly spaced elements. An input step of 0 repeats one element. */
static int ld_copy_T(T *restrict out, int out_step, const T *restrict in, int in_step, int count)
{
    for (int i = 0; i < count; i++) out[i * out_step] = in[i * in_step];
    return 0;
}

static int ld_cast_T_R(R *out, const T *in, int count)
{
    for (int i = 0; i < count; i++) out[i] = (R)in[i];
    return 0;
}

/* C leaves the cast of a float that does not fit undefined. This wraps, and NaN gives 0. */
static int ld_truncate_T(T *out, const float *in, int count)
{
    for (int i = 0; i < count; i++) out[i] = (T)(fabsf(in[i]) < 0x1p63f ? (long long)in[i] : 0);
    return 0;
}

static int ld_indices_fit_T(const T *indices, int count, int size)
{
    for (int i = 0; i < count; i++) {
        if (indices[i] < 0 || indices[i] >= size) return 0;
    }
    return 1;
}

/* Gathers the indexed entries of [rows, size, bytes] into [rows, count, bytes]. */
static int ld_take_T(int8_t *out, const int8_t *in, const T *indices, int count, int rows, int size,
                     int bytes)
{
    if (!ld_indices_fit_T(indices, count, size)) return -1;
    for (int row = 0; row < rows; row++, in += size * bytes) {
        for (int i = 0; i < count; i++, out += bytes) {
            memcpy(out, in + (int)indices[i] * bytes, (size_t)bytes);
        }
    }
    return 0;
}

/* Writes [rows, count, bytes] to the indexed entries of [rows, size, bytes]. */
static int ld_put_T(int8_t *out, const int8_t *in, const T *indices, int count, int rows, int size,
                    int bytes)
{
    if (!ld_indices_fit_T(indices, count, size)) return -1;
    for (int row = 0; row < rows; row++, out += size * bytes) {
        for (int i = 0; i < count; i++, in += bytes) {
            memcpy(out + (int)indices[i] * bytes, in, (size_t)bytes);
        }
    }
    return 0;
}

/* Integers wrap around, as PyTorch's do. */
static T ld_plus_T(T a, T b)
{
    return (T)((uint64_t)a + (uint64_t)b);
}

static float ld_plus_f32(float a, float b)
{
    return a + b;
}

/* Adds single elements at flat positions, which may repeat. */
static int ld_accumulate_T(T *out, const T *in, const long long *positions, int count, int size)
{
    if (!ld_indices_fit_i64(positions, count, size)) return -1;
    for (int i = 0; i < count; i++) out[positions[i]] = ld_plus_T(out[positions[i]], in[i]);
    return 0;
}
