/* What this CPU can run. It is compiled for the plainest CPU of its kind, as is all but the kernels. */
#include "auxv.h"
#include "catalogue.h"

static long system_call(long number, long first, long second, long third) {
  register long a0 __asm__("a0") = first, a1 __asm__("a1") = second, a2 __asm__("a2") = third, a7 __asm__("a7") = number;
  __asm__ volatile("ecall" : "+r"(a0) : "r"(a1), "r"(a2), "r"(a7) : "memory");
  return a0;
}

/* No instruction can ask without trapping. Linux says whether this process may use vectors. */
static int may_use_vectors(void) { return auxiliary_value(AT_HWCAP) >> ('v' - 'a') & 1; }

uint32_t tmac_cpu_features(uint32_t wanted) {
  long bytes = 0; /* in a vector */
  if (may_use_vectors())
    __asm__ volatile(".option push\n .option arch, +v\n vsetvli %0, zero, e8, m1, ta, ma\n .option pop" : "=r"(bytes));
  return wanted & ((bytes ? HAS_V : 0) | (bytes >= 32 ? HAS_ZVL256B : 0));
}
