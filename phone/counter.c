// A QEMU plugin that counts the aarch64 instructions of the guest's main thread.
//
// Usage: qemu-aarch64 -plugin counter.so,to=FILE
//
// Each time the guest calls getppid, the plugin writes the counts since the previous call to FILE,
// as one line in the order of `Counts`. runner.cpp makes that call before and after an inference.

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Debian ships no header for the plugin interface, so these are the parts in use.
typedef uint64_t PluginId;
struct Block;
struct Instruction;
typedef void OnSystemCall(
    PluginId, unsigned cpu, int64_t number,
    uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t);
void qemu_plugin_register_vcpu_syscall_cb(PluginId, OnSystemCall*);
void qemu_plugin_register_vcpu_tb_trans_cb(PluginId, void (*)(PluginId, struct Block*));
void qemu_plugin_register_vcpu_tb_exec_cb(struct Block*, void (*)(unsigned, void*), int, void*);
size_t qemu_plugin_tb_n_insns(const struct Block*);
struct Instruction* qemu_plugin_tb_get_insn(const struct Block*, size_t);
const void* qemu_plugin_insn_haddr(const struct Instruction*);

// builds.py defines this as the version of the interface that the installed QEMU takes.
int qemu_plugin_version = INTERFACE_VERSION;

enum { GETPPID = 173, READS_NO_REGISTERS = 0 };

typedef struct {
  uint64_t all, dot_products, matrix_products;
} Counts;

static Counts counts;
static char* path;

// SDOT and UDOT, by vector or by element.
static int is_dot_product(uint32_t word) {
  return (word & 0x9fe0fc00) == 0x0e809400 || (word & 0x9fc0f400) == 0x0f80e000;
}

// SMMLA, UMMLA and USMMLA, which are the i8mm extension's matrix products.
static int is_matrix_product(uint32_t word) { return (word & 0xdfe0f400) == 0x4e80a400; }

static void add_block(unsigned cpu, void* data) {
  const Counts* block = data;
  if (cpu == 0) {
    counts.all += block->all;
    counts.dot_products += block->dot_products;
    counts.matrix_products += block->matrix_products;
  }
}

// A block has no branch before its end, so it is classified once, when QEMU translates it.
static void classify_block(PluginId id, struct Block* block) {
  Counts* own = calloc(1, sizeof *own);
  if (!own) abort();
  own->all = qemu_plugin_tb_n_insns(block);
  for (size_t index = 0; index < own->all; ++index) {
    const uint32_t* word = qemu_plugin_insn_haddr(qemu_plugin_tb_get_insn(block, index));
    own->dot_products += word && is_dot_product(*word);
    own->matrix_products += word && is_matrix_product(*word);
  }
  qemu_plugin_register_vcpu_tb_exec_cb(block, add_block, READS_NO_REGISTERS, own);
}

static void write_at_mark(
    PluginId id, unsigned cpu, int64_t number,
    uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e, uint64_t f, uint64_t g, uint64_t h) {
  if (cpu != 0 || number != GETPPID) return;
  FILE* file = fopen(path, "w");
  if (!file) abort();
  fprintf(file, "%" PRIu64 " %" PRIu64 " %" PRIu64 "\n",
          counts.all, counts.dot_products, counts.matrix_products);
  fclose(file);
  counts = (Counts){0};
}

int qemu_plugin_install(PluginId id, const void* info, int argc, char** argv) {
  if (argc != 1 || strncmp(argv[0], "to=", 3) != 0) return EXIT_FAILURE;
  path = strdup(argv[0] + 3);
  qemu_plugin_register_vcpu_tb_trans_cb(id, classify_block);
  qemu_plugin_register_vcpu_syscall_cb(id, write_at_mark);
  return EXIT_SUCCESS;
}
