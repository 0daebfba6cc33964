/* Semihosting needs no C library, so nothing here can hide a model's use of the heap. */
#include "host.h"

#include <string.h>

enum { OPEN = 0x01, PRINT = 0x04, WRITE = 0x05, READ = 0x06, EXIT = 0x18 };
enum { FOR_READING = 1, FOR_WRITING = 5, RUN_TIME_ERROR = 0x20023 };

uint32_t driver_ticks;

static uintptr_t from_test, to_test;

static uintptr_t request(int operation, const void *parameters)
{
    register uintptr_t result __asm__("r0") = (uintptr_t)operation;
    register const void *block __asm__("r1") = parameters;
    __asm__ volatile("bkpt 0xAB" : "+r"(result) : "r"(block) : "memory");
    return result;
}

static uintptr_t open_pipe(const char *path, uintptr_t mode)
{
    const uintptr_t parameters[] = {(uintptr_t)path, mode, strlen(path)};
    return request(OPEN, parameters);
}

/* Reads or writes all the bytes. One request may leave some of them over. */
static void transfer(int operation, uintptr_t pipe, uintptr_t address, size_t bytes)
{
    while (bytes) {
        const uintptr_t parameters[] = {pipe, address, bytes};
        const size_t left = request(operation, parameters);
        if (left >= bytes) host_fail("the test has closed its pipe");
        address += bytes - left;
        bytes = left;
    }
}

void host_connect(void)
{
    /* These are QEMU's own standard input and output. */
    from_test = open_pipe("/dev/stdin", FOR_READING);
    to_test = open_pipe("/dev/stdout", FOR_WRITING);
}

void host_send(const void *data, size_t bytes)
{
    transfer(WRITE, to_test, (uintptr_t)data, bytes);
}

void host_send_word(uint32_t word)
{
    host_send(&word, sizeof word);
}

void host_receive(void *data, size_t bytes)
{
    transfer(READ, from_test, (uintptr_t)data, bytes);
}

uint32_t host_receive_word(void)
{
    uint32_t word = 0;
    host_receive(&word, sizeof word);
    return word;
}

void host_fail(const char *reason)
{
    request(PRINT, reason);
    for (;;) request(EXIT, (const void *)RUN_TIME_ERROR);
}

void on_fault(void)
{
    host_fail("the core has faulted");
}
