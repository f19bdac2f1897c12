/* What the hand-written C needs to know of this architecture. */
#ifndef TMAC_MACHINE_H
#define TMAC_MACHINE_H

#include <stdint.h>

/* A bit for each feature that a target names. */
enum { HAS_ASIMD = 1 << 0, HAS_ASIMDDP = 1 << 1, HAS_I8MM = 1 << 2, HAS_SME = 1 << 3, HAS_SME2 = 1 << 4 };

/* Tells the core that this thread is only waiting. */
static inline void relax(void) { __asm__ volatile("yield"); }

/* ---- SME. None of this may run until the system has said that the CPU has it. ---- */

#define TMAC_HAS_MATRIX_UNIT
#define WITH_SME(code) ".arch_extension sme\n" code
#if defined(__linux__) && !defined(__ANDROID__)
#define X18_IF_FREE "x18",
#else
#define X18_IF_FREE
#endif

/* On Linux each thread has its own, and may change it at any time. */
static inline int has_our_streaming_length(void) {
  int64_t bytes;
  __asm__ volatile(WITH_SME("rdsvl %0, #1") : "=r"(bytes));
  return bytes == 64;
}

/* A caller may leave data in ZA, and point TPIDR2_EL0 at this. Whoever wants ZA saves the data for it, and clears the
 * register to say so. See "The ZA lazy saving scheme" in Arm's AAPCS64. */
typedef struct {
  char *buffer;
  uint16_t slices, reserved[3];
} lazy_save;

/* Refuses where ZA is in use in a way that this doesn't know. */
static inline int claim_matrix_unit(void) {
  uint64_t modes;
  const lazy_save *save;
  __asm__ volatile(WITH_SME("mrs %0, SVCR\n mrs %1, TPIDR2_EL0") : "=r"(modes), "=r"(save));
  if (!has_our_streaming_length()) return 0;
  if (!modes) return 1;
  if (!save || save->reserved[0] || save->reserved[1] || save->reserved[2]) return 0;
  for (int slice = 0; save->buffer && slice < save->slices; slice++)
    __asm__ volatile(WITH_SME("mov w12, %w0\n str za[w12, 0], [%1]") ::"r"(slice), "r"(save->buffer + 64 * slice)
                     : "x12", "memory");
  __asm__ volatile(WITH_SME("msr TPIDR2_EL0, xzr") ::: "memory");
  return 1;
}

/* Calls a kernel in streaming mode, with ZA on. It takes eleven whole numbers or pointers, and one float.
 * Each change of mode clears every vector register, and raises every flag in FPSR. */
static inline void run_on_matrix_unit(void (*kernel)(void), const int64_t arguments[11], float real) {
  __asm__ volatile(WITH_SME("mov w9, %w2\n mrs x10, FPSR\n"
                            "ldp x0, x1, [%1, 64]\n ldr x2, [%1, 80]\n stp x0, x1, [sp, -32]!\n stp x2, x10, [sp, 16]\n"
                            "ldp x0, x1, [%1]\n ldp x2, x3, [%1, 16]\n ldp x4, x5, [%1, 32]\n ldp x6, x7, [%1, 48]\n"
                            "smstart\n fmov s0, w9\n blr %0\n smstop\n"
                            "ldr x10, [sp, 24]\n msr FPSR, x10\n add sp, sp, 32")
                   :
                   : "r"(kernel), "r"(arguments), "r"(real)
                   : "x0", "x1", "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13", "x14", "x15",
                     "x16", "x17", X18_IF_FREE "x30", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10",
                     "v11", "v12", "v13", "v14", "v15", "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24",
                     "v25", "v26", "v27", "v28", "v29", "v30", "v31", "cc", "memory");
}

#endif
