/* The checks by which the stand-ins refuse arguments that nnlib's guide rules out. */

#define LD_REQUIRE(condition) \
    do { \
        if (!(condition)) return -1; \
    } while (0)

static int ld_within(long long x, long long low, long long high)
{
    return low <= x && x <= high;
}

static int ld_is_aligned(const void *pointer, size_t alignment)
{
    return pointer != NULL && (uintptr_t)pointer % alignment == 0;
}

/* True if a pointer is not NULL, and is aligned for its own type. */
#define LD_IS_VALID(pointer) ld_is_aligned(pointer, sizeof *(pointer))

static int ld_bytes_are_apart(const void *a, size_t a_bytes, const void *b, size_t b_bytes)
{
    return (uintptr_t)a + a_bytes <= (uintptr_t)b || (uintptr_t)b + b_bytes <= (uintptr_t)a;
}

/* True if two arrays, with these numbers of elements, are valid and do not overlap. */
#define LD_ARE_APART(a, a_count, b, b_count) \
    (LD_IS_VALID(a) && LD_IS_VALID(b) && \
     ld_bytes_are_apart(a, (size_t)(a_count) * sizeof *(a), b, (size_t)(b_count) * sizeof *(b)))

/* True if an elementwise kernel's result is apart from its input, or is exactly that input. */
#define LD_MAY_WRITE(out, out_count, in, in_count) \
    (LD_ARE_APART(out, out_count, in, in_count) || \
     (LD_IS_VALID(out) && (const void *)(out) == (in) && (out_count) == (in_count) && \
      sizeof *(out) == sizeof *(in)))

/* Fills all the scratch that nnlib may use, so that a tensor planned inside it is corrupted here
 * as it would be on a DSP. Returns 0 if the scratch is not aligned. */
static int ld_fill_scratch(void *scratch, int bytes)
{
    if (!ld_is_aligned(scratch, 16) || bytes < 0) return 0;
    memset(scratch, 0xA5, (size_t)bytes);
    return 1;
}

/* Returns the number of elements in a shape, or 0 if it has none or is not valid. */
static int ld_count(const int *shape, int rank)
{
    int count = LD_IS_VALID(shape);
    for (int axis = 0; count && axis < rank; axis++) count *= shape[axis] > 0 ? shape[axis] : 0;
    return count;
}

static int ld_round_up(int x, int multiple)
{
    return (x + multiple - 1) / multiple * multiple;
}

static int ld_larger(int a, int b)
{
    return a > b ? a : b;
}

/* Returns the bytes of an element, given nnlib's code for its type. */
static int ld_precision_bytes(int precision)
{
    if (precision == -1) return 4;
    return precision == 16 || precision == -7 || precision == -8 ? 2 : 1;
}
