/* Runs a folder of C that was compiled with the default name, `model`. */
#include <string.h>

#include "model.h"

static unsigned char arena[MODEL_ARENA_BYTES]
    __attribute__((aligned(MODEL_ALIGNMENT), section(".bss.model_arena")));

/* Call this once, after ethosu_init. The self-test includes model_init, and resets the state. */
int start_model(void)
{
    return model_self_test(arena, sizeof arena);
}

/* Call this when a new stream of inputs begins. */
int reset_model(void)
{
    return model_reset(arena);
}

int run_model(const void *input, void *output)
{
    memcpy(model_input(arena), input, MODEL_INPUT_BYTES);
    const int status = model_run(arena);
    if (status == MODEL_OK) memcpy(output, model_output_0(arena), MODEL_OUTPUT_0_BYTES);
    return status;
}
