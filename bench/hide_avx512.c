// `hide_avx512` masks the AVX-512 and AMX bits of CPUID for the entire process, so
// that libraries choose the kernels they would choose on an AVX2 machine. XLA's own flag does not
// affect the library that runs its matmuls. This needs Linux and a CPU with `cpuid_fault`.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

// Bits of CPUID leaf 7.
#define AVX512_IN_EBX 0xdc230000u
#define AVX512_IN_ECX 0x00005842u
#define AVX512_AND_AMX_IN_EDX 0x03c0010cu
#define AVX512_BF16_IN_EAX 0x00000020u  // of subleaf 1
#define AVX10_IN_EDX 0x00080000u        // of subleaf 1

static long set_cpuid_enabled(int is_enabled) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, is_enabled); }

static void emulate_cpuid(int signal_number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (info->si_code != SI_KERNEL || memcmp((void *)registers[REG_RIP], "\x0f\xa2", 2)) {
        signal(signal_number, SIG_DFL);  // a real fault: it recurs on return, and is then fatal
        return;
    }
    unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], a, b, c, d;
    set_cpuid_enabled(1);
    __cpuid_count(leaf, subleaf, a, b, c, d);
    set_cpuid_enabled(0);
    if (leaf == 7 && subleaf == 0) {
        b &= ~AVX512_IN_EBX;
        c &= ~AVX512_IN_ECX;
        d &= ~AVX512_AND_AMX_IN_EDX;
    } else if (leaf == 7 && subleaf == 1) {
        a &= ~AVX512_BF16_IN_EAX;
        d &= ~AVX10_IN_EDX;
    }
    registers[REG_RAX] = a;
    registers[REG_RBX] = b;
    registers[REG_RCX] = c;
    registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

// Returns 0, or -1 where CPUID cannot be intercepted. Threads started later inherit the setting.
int hide_avx512(void) {
    struct sigaction action = {.sa_sigaction = emulate_cpuid, .sa_flags = SA_SIGINFO};
    return sigaction(SIGSEGV, &action, NULL) ? -1 : set_cpuid_enabled(0);
}
