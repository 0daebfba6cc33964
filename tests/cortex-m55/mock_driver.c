/* Arm's Ethos-U driver, with the test's simulator in the NPU's place.
 *
 * It ends the firmware on all that the real driver refuses, and also on what that lets pass
 * although a data cache would corrupt it. The test checks the stream's header and each address. */
#include "host.h"

#define REQUIRE(condition) \
    do { \
        if (!(condition)) host_fail("the driver requires that " #condition); \
    } while (0)

enum { WEIGHTS, SCRATCH, FAST_SCRATCH, REGIONS };
enum { NPU_ALIGNMENT = 16, CACHE_LINE = 32 };

struct ethosu_driver {
    int is_reserved;
};

static struct ethosu_driver the_driver;

void ethosu_flush_dcache(const uint64_t *bases, const size_t *sizes, int count);
void ethosu_invalidate_dcache(const uint64_t *bases, const size_t *sizes, int count);

struct ethosu_driver *ethosu_reserve_driver(void)
{
    /* The real driver would wait for ever. */
    REQUIRE(!the_driver.is_reserved);
    the_driver.is_reserved = 1;
    return &the_driver;
}

void ethosu_release_driver(struct ethosu_driver *driver)
{
    REQUIRE(driver == &the_driver && driver->is_reserved);
    driver->is_reserved = 0;
}

static void send_memory(uintptr_t address, size_t bytes)
{
    host_send_word(address);
    host_send_word(bytes);
    host_send((const void *)address, bytes);
}

int ethosu_invoke_v3(struct ethosu_driver *driver, const void *commands, const int command_bytes,
                     uint64_t *const bases, const size_t *sizes, const int count, void *user_data)
{
    const uint32_t start = ticks();
    (void)user_data;
    REQUIRE(driver == &the_driver && driver->is_reserved);
    REQUIRE(commands && bases && sizes && count == REGIONS);
    REQUIRE(command_bytes > 0 && command_bytes % 4 == 0);
    for (int i = 0; i < count; i++) {
        REQUIRE(bases[i] && bases[i] <= UINT32_MAX && bases[i] % NPU_ALIGNMENT == 0);
        REQUIRE(i == WEIGHTS || (bases[i] % CACHE_LINE == 0 && sizes[i] % CACHE_LINE == 0));
    }
    ethosu_flush_dcache(bases, sizes, count);
    host_send_word(MESSAGE_NPU_JOB);
    send_memory((uintptr_t)commands, (size_t)command_bytes);
    for (int i = 0; i < count; i++) send_memory((uintptr_t)bases[i], sizes[i]);
    const int status = (int)host_receive_word();
    for (int i = SCRATCH; i < count; i++) host_receive((void *)(uintptr_t)bases[i], sizes[i]);
    ethosu_invalidate_dcache(bases, sizes, count);
    driver_ticks += ticks() - start;
    return status;
}
