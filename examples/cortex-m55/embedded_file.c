/* Embeds a .pte or a .tflite as `model_file`. Define MODEL_FILE as its path, in quotes. */
__asm__(".section .rodata.ethosu_file, \"a\"\n"
        ".global model_file, model_file_end\n"
        ".balign 32\n"
        "model_file: .incbin \"" MODEL_FILE "\"\n"
        "model_file_end:\n"
        ".previous");
