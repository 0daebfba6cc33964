// A library for LD_PRELOAD that makes an x86-64 processor report AVX2 as its widest extension.
//
// Runtimes choose their kernels by the CPUID instruction. Linux can make that instruction fault in
// one process, and the handler here then answers it without the newer extensions.

#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#define BIT(position) (1u << (position))

enum { EXTENDED_FEATURES = 7 };
static const unsigned char CPUID_OPCODE[] = {0x0F, 0xA2};

// The bits of AVX-512 and AMX in the first subleaf of the extended features.
static const unsigned NEWER_IN_EBX =
    BIT(16) | BIT(17) | BIT(21) | BIT(26) | BIT(27) | BIT(28) | BIT(30) | BIT(31);
static const unsigned NEWER_IN_ECX = BIT(1) | BIT(6) | BIT(11) | BIT(12) | BIT(14);
static const unsigned NEWER_IN_EDX =
    BIT(2) | BIT(3) | BIT(8) | BIT(22) | BIT(23) | BIT(24) | BIT(25);

static long allow_cpuid(int is_allowed) {
  return syscall(SYS_arch_prctl, ARCH_SET_CPUID, is_allowed);
}

static void answer_cpuid(int number, siginfo_t* fault, void* context) {
  greg_t* registers = ((ucontext_t*)context)->uc_mcontext.gregs;
  const void* instruction = (const void*)registers[REG_RIP];
  if (fault->si_code != SI_KERNEL || memcmp(instruction, CPUID_OPCODE, sizeof CPUID_OPCODE)) {
    // This is a real crash, which must still end the process.
    signal(number, SIG_DFL);
    raise(number);
    return;
  }
  unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], eax, ebx, ecx, edx;
  allow_cpuid(1);
  __cpuid_count(leaf, subleaf, eax, ebx, ecx, edx);
  allow_cpuid(0);
  if (leaf == EXTENDED_FEATURES && subleaf == 0) {
    ebx &= ~NEWER_IN_EBX;
    ecx &= ~NEWER_IN_ECX;
    edx &= ~NEWER_IN_EDX;
  } else if (leaf == EXTENDED_FEATURES) {
    // The later subleaves list only extensions that came after AVX-512, such as AVX-VNNI and AVX10.
    eax = ebx = ecx = edx = 0;
  }
  registers[REG_RAX] = eax;
  registers[REG_RBX] = ebx;
  registers[REG_RCX] = ecx;
  registers[REG_RDX] = edx;
  registers[REG_RIP] += sizeof CPUID_OPCODE;
}

__attribute__((constructor)) static void hide_extensions(void) {
  struct sigaction action = {.sa_sigaction = answer_cpuid, .sa_flags = SA_SIGINFO};
  if (sigaction(SIGSEGV, &action, NULL) || allow_cpuid(0)) {
    perror("Cannot hide AVX-512, which takes a processor with the flag cpuid_fault");
    exit(EXIT_FAILURE);
  }
}
