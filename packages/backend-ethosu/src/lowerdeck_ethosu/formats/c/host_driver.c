/* Arm's driver as the host's build of a folder has it: each run goes to the simulator. */
#include <stddef.h>
#include <stdint.h>

struct ethosu_driver;

int (*ld_simulate)(const void *commands, int command_bytes, const uint64_t *bases,
                   const size_t *sizes, int count);

struct ethosu_driver *ethosu_reserve_driver(void)
{
    return NULL;
}

void ethosu_release_driver(struct ethosu_driver *driver)
{
    (void)driver;
}

int ethosu_invoke_v3(struct ethosu_driver *driver, const void *commands, const int command_bytes,
                     uint64_t *const bases, const size_t *sizes, const int count, void *user_data)
{
    (void)driver, (void)user_data;
    return ld_simulate(commands, command_bytes, bases, sizes, count);
}
