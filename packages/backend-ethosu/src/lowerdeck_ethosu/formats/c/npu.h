/* Runs a command stream through Arm's Ethos-U driver. The firmware initializes that driver. */
#ifndef LD_NPU_H
#define LD_NPU_H

/* These are as in ethosu_driver.h, so that the model builds without the driver's include path. */
struct ethosu_driver;
struct ethosu_driver *ethosu_reserve_driver(void);
void ethosu_release_driver(struct ethosu_driver *driver);
int ethosu_invoke_v3(struct ethosu_driver *driver, const void *commands, const int command_bytes,
                     uint64_t *const bases, const size_t *sizes, const int count, void *user_data);

/* Runs one stream, and waits for its end. The driver calls ethosu_flush_dcache on the regions
 * before the run, and ethosu_invalidate_dcache after it. Both scratches are whole cache lines. */
static int ld_run_on_npu(void *scratch, size_t scratch_bytes, const void *commands,
                         int command_bytes, const void *weights, size_t weight_bytes,
                         void *fast_scratch, size_t fast_scratch_bytes)
{
    /* The driver may write to this array, to put its own fast memory in the third place. */
    uint64_t bases[] = {(uintptr_t)weights, (uintptr_t)scratch, (uintptr_t)fast_scratch};
    const size_t sizes[] = {weight_bytes, scratch_bytes, fast_scratch_bytes};
    /* A driver that is built for several kinds of NPU gives NULL, and chooses one later. */
    struct ethosu_driver *driver = ethosu_reserve_driver();
    const int status = ethosu_invoke_v3(driver, commands, command_bytes, bases, sizes, 3, NULL);
    ethosu_release_driver(driver);
    return status;
}

#endif
