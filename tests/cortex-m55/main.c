/* Serves the test's requests with the functions of examples/cortex-m55/application.c. */
#include "host.h"
#include "model.h"

enum { SELF_TEST, RESET, RUN };

int start_model(void);
int reset_model(void);
int run_model(const void *input, void *output);

static unsigned char input[MODEL_INPUT_BYTES], output[MODEL_OUTPUT_0_BYTES];
static uint32_t run_ticks;

/* The linker's `--wrap` sends each call of model_run here. */
int __real_model_run(void *arena);

int __wrap_model_run(void *arena)
{
    driver_ticks = 0;
    const uint32_t start = ticks();
    const int status = __real_model_run(arena);
    run_ticks = ticks() - start - driver_ticks;
    return status;
}

static int serve(uint32_t request)
{
    if (request == SELF_TEST) return start_model();
    if (request == RESET) return reset_model();
    host_receive(input, sizeof input);
    return run_model(input, output);
}

int main(void)
{
    host_connect();
    for (;;) {
        const int status = serve(host_receive_word());
        host_send_word(MESSAGE_DONE);
        host_send_word((uint32_t)status);
        host_send_word(run_ticks);
        host_send_word(sizeof output);
        host_send(output, sizeof output);
    }
}
