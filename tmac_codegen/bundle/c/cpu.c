/* What this CPU can run. It is compiled for the plainest CPU of its kind, as is all but the kernels. */
#include "catalogue.h"

#include <cpuid.h>

uint32_t tmac_cpu_features(void) {
  unsigned a, b, c, d, basic, extended, leaf7;
  if (!__get_cpuid(1, &a, &b, &basic, &d) || !__get_cpuid_count(7, 0, &a, &leaf7, &c, &d) ||
      !__get_cpuid(0x80000001, &a, &b, &extended, &d) || !(basic & bit_OSXSAVE))
    return 0;
  /* A CPU may have registers that the operating system doesn't save. */
  unsigned saved;
  __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if ((saved & 6) != 6 || !(basic & bit_AVX)) return 0;
  return (leaf7 & bit_AVX2 ? HAS_AVX2 : 0) | (basic & bit_FMA ? HAS_FMA : 0) | (basic & bit_F16C ? HAS_F16C : 0) |
         (leaf7 & bit_BMI ? HAS_BMI1 : 0) | (leaf7 & bit_BMI2 ? HAS_BMI2 : 0) | (basic & bit_MOVBE ? HAS_MOVBE : 0) |
         (extended & bit_LZCNT ? HAS_ABM : 0);
}
