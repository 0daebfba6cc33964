/* Talks to the test through QEMU's semihosting, and counts instructions. */
#include <stddef.h>
#include <stdint.h>

/* What each message to the test begins with. */
enum { MESSAGE_NPU_JOB, MESSAGE_DONE };

void host_connect(void);
void host_send(const void *data, size_t bytes);
void host_send_word(uint32_t word);
void host_receive(void *data, size_t bytes);
uint32_t host_receive_word(void);

/* Prints why the firmware cannot go on, and ends QEMU. */
__attribute__((noreturn)) void host_fail(const char *reason);

/* Returns the board's counter, which under QEMU's `-icount` advances with each instruction. */
static inline uint32_t ticks(void)
{
    __asm__ volatile("" ::: "memory");
    return *(volatile uint32_t *)0x49302018;
}

/* The ticks that the mock driver has taken, which are not the model's own. */
extern uint32_t driver_ticks;
