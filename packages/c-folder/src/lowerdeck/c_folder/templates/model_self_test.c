/* One known input and output of the model `@name@`, to run on your board.
 *
 * Call @name@_self_test from your firmware, or define LOWERDECK_SELF_TEST_MAIN to get a program. */
#include "@name@.h"

#include <math.h>
#include <string.h>

@constants@
@tolerance@

/* Sets `is_right` to 0 unless the error is within the tolerance, relative to the L2 norm. */
#define COMPARE(actual, expected, count) \
    do { \
        float error = 0, norm = 0; \
        int differences = 0; \
        for (int i = 0; i < (count); i++) { \
            const float got = (float)(actual)[i], wanted = (float)(expected)[i]; \
            if (isfinite(wanted)) norm += wanted * wanted; \
            if ((actual)[i] == (expected)[i] || (isnan(got) && isnan(wanted))) continue; \
            error += (got - wanted) * (got - wanted); \
            differences++; \
        } \
        if (differences && !(error < TOLERANCE * TOLERANCE * norm)) is_right = 0; \
    } while (0)

int @name@_self_test(void *arena, size_t bytes)
{
    int is_right = 1, status = @name@_init(arena, bytes);
    if (status != @NAME@_OK) return status;
@inputs@    status = @name@_run(arena);
    if (status != @NAME@_OK) return status;
@comparisons@    return is_right ? @name@_reset(arena) : @NAME@_WRONG_OUTPUT;
}

#ifdef LOWERDECK_SELF_TEST_MAIN
#include <stdio.h>

int main(void)
{
    static unsigned char arena[@NAME@_ARENA_BYTES] __attribute__((aligned(@NAME@_ALIGNMENT)));
    const int status = @name@_self_test(arena, sizeof arena);
    printf("The self-test of @name@ %s with status %d.\n", status ? "failed" : "passed", status);
    return status != @NAME@_OK;
}
#endif
