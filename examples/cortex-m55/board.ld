/* The memories of Arm's MPS3 board with a Corstone-300, which QEMU calls mps3-an547. */
MEMORY {
    ITCM (rx) : ORIGIN = 0x00000000, LENGTH = 512K
    DTCM (rw) : ORIGIN = 0x20000000, LENGTH = 512K
    SRAM (rw) : ORIGIN = 0x21000000, LENGTH = 4M
    FLASH (r) : ORIGIN = 0x28000000, LENGTH = 8M
    DRAM (rw) : ORIGIN = 0x60000000, LENGTH = 256M
}

/* These two must match the memory mode, which here is Shared_Sram. */
REGION_ALIAS("CONSTANTS", FLASH);
REGION_ALIAS("ARENA", SRAM);

ENTRY(reset)

SECTIONS {
    /* The NPU's sections come first, or the patterns further down would take them. */
    .npu_constants : ALIGN(32) { *(.rodata.ethosu_*) } > CONSTANTS AT > FLASH
    .npu_cache (NOLOAD) : { *(.bss.ethosu_fast_scratch) } > SRAM AT > SRAM
    .model_arena (NOLOAD) : { *(.bss.model_arena) } > ARENA AT > ARENA

    .text : { KEEP(*(.vectors)) *(.text*) } > ITCM
    .ARM.exidx : { *(.ARM.exidx*) } > ITCM
    .rodata : { *(.rodata*) } > FLASH
    .data : { *(.data*) } > DTCM AT > FLASH
    .bss (NOLOAD) : { *(.bss*) *(COMMON) } > DTCM AT > DTCM
}

constants_start = ADDR(.npu_constants);
constants_end = ADDR(.npu_constants) + SIZEOF(.npu_constants);
constants_image = LOADADDR(.npu_constants);
data_start = ADDR(.data);
data_end = ADDR(.data) + SIZEOF(.data);
data_image = LOADADDR(.data);
bss_start = ADDR(.bss);
bss_end = ADDR(.bss) + SIZEOF(.bss);
stack_top = ORIGIN(DTCM) + LENGTH(DTCM);
