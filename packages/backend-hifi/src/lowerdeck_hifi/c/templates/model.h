/* The model `@name@`, compiled by Lowerdeck for @target@ in @scheme@.
 *
 * All that changes lives in an arena that the caller owns, so any number of models, or of copies of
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
/* Inputs, outputs, activations and state. */
#define @NAME@_ACTIVATION_BYTES @activation_bytes@
/* nnlib's working memory. If your release wants more, @name@_init says so: define this larger. */
#ifndef @NAME@_SCRATCH_BYTES
#define @NAME@_SCRATCH_BYTES @scratch_bytes@
#endif
#define @NAME@_ARENA_BYTES (@NAME@_ACTIVATION_BYTES + @NAME@_SCRATCH_BYTES)

/* What the functions return. A positive number is the call in @name@.c that failed. */
#define @NAME@_OK 0
#define @NAME@_BAD_ARENA (-1) /* It is NULL, not aligned or too small. */
#define @NAME@_WRONG_OUTPUT (-2) /* Only from the self-test. */
#define @NAME@_CHECK_FAILED (@first_check_status@) /* Or lower: see @name@_check_message. */

/* Checks the arena, checks the scratch against what nnlib asks for each call, and resets. */
int @name@_init(void *arena, size_t bytes);

/* Puts the state back to its initial value. Call it after a failed run too. */
int @name@_reset(void *arena);

/* Runs the model once. It fails on an index out of range, on an integer division by zero, and on
 * inputs that break one of the model's assertions. */
int @name@_run(void *arena);

/* The message, in UTF-8, of the assertion that a status stands for. NULL for any other status. */
const char *@name@_check_message(int status);

/* Runs a known input, and compares the outputs. It resets the state too. */
int @name@_self_test(void *arena, size_t bytes);

/* Tensors are dense and row-major. With a scale, real = (stored - zero point) * scale. */
@ends@
#ifdef __cplusplus
}
#endif

#endif
