/* What all of Lowerdeck's own kernels of two operands share.
 *
 * An operand's step is 1, or 0 to repeat one element. The steps are constants at every call, so a
 * compiler gives each form its own loop. The result may take the place of an operand of step 1. */

#define LD_PAIR_PARAMETERS(type) \
    const type *left, int left_step, const type *right, int right_step, int count

/* The body of such a kernel. `result` is written in terms of a and b. */
#define LD_FOR_PAIRS(type, result) \
    for (int i = 0; i < count; i++) { \
        const type a = left[i * left_step], b = right[i * right_step]; \
        out[i] = result; \
    } \
    return 0
