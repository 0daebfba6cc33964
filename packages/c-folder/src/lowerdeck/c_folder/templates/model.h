/* The model `@name@`, compiled by Lowerdeck for @target@ in @scheme@.
 *
 * All mutable data lives in an arena that the caller owns, so any number of models, or of copies of
 * this one, can run side by side. Nothing is allocated.
 *
 *     static unsigned char arena[@NAME@_ARENA_BYTES] __attribute__((aligned(@NAME@_ALIGNMENT)));
 *     @name@_init(arena, sizeof arena);
 *     ...then for each call: write the inputs, call @name@_run(arena), and read the outputs.
 *
 * Inputs and outputs share the arena with the layers between them. A run overwrites the inputs, and
 * writing an input may overwrite the last outputs. */
#ifndef @NAME@_H_INCLUDED
#define @NAME@_H_INCLUDED

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define @NAME@_ALIGNMENT @alignment@
/* The part of the arena that holds the inputs, outputs, activations and state. */
#define @NAME@_ACTIVATION_BYTES @activation_bytes@
/* The kernels' working memory. If @name@_init fails because they need more, define this larger. */
#ifndef @NAME@_SCRATCH_BYTES
#define @NAME@_SCRATCH_BYTES @scratch_bytes@
#endif
#define @NAME@_ARENA_BYTES (@NAME@_ACTIVATION_BYTES + @NAME@_SCRATCH_BYTES)

/* What the functions return. A positive number is the call in @name@.c that failed. */
#define @NAME@_OK 0
#define @NAME@_BAD_ARENA (-1) /* The arena is NULL, not aligned or too small. */
#define @NAME@_WRONG_OUTPUT (-2) /* The self-test got other outputs than expected. */
#define @NAME@_CHECK_FAILED (@first_check_status@) /* Or lower: see @name@_check_message. */

/* Checks the arena, checks that the scratch is enough for each call, and resets the state. */
int @name@_init(void *arena, size_t bytes);

/* Puts the state back to its initial value. Call it after a failed run too. */
int @name@_reset(void *arena);

/* Runs the model once. It fails on an index out of range, on an integer division by zero, and on
 * inputs that break one of the model's assertions. */
int @name@_run(void *arena);

/* Returns the message, in UTF-8, of the assertion that failed with this status, or else NULL. */
const char *@name@_check_message(int status);

/* Runs a known input, and compares the outputs with the expected ones. It resets the state too. */
int @name@_self_test(void *arena, size_t bytes);

/* Tensors are dense and row-major. A quantized element represents (stored - zero point) * scale. */
@accessors@@declarations@
#ifdef __cplusplus
}
#endif

#endif
