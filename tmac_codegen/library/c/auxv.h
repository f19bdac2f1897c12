/* What Linux told this process as it started, read with no libc. The includer defines `system_call`.
 * The calls' numbers are the generic ones, which ARM and RISC-V have. */
#pragma once
#include <stdint.h>

enum { AT_HWCAP = 16, AT_HWCAP2 = 26 };

static long system_call(long number, long first, long second, long third);

/* It is 0 if there is none, or if the process may not read them, as in some Android apps. */
static uint64_t auxiliary_value(uint64_t kind) {
  enum { SYS_OPENAT = 56, SYS_CLOSE = 57, SYS_READ = 63, O_CLOEXEC = 02000000, MOST_PAIRS = 64 };
  uint64_t pairs[MOST_PAIRS][2];
  const long file = system_call(SYS_OPENAT, 0, (long)"/proc/self/auxv", O_CLOEXEC);
  if (file < 0) return 0;
  const long count = system_call(SYS_READ, file, (long)pairs, sizeof pairs) / (long)sizeof *pairs;
  system_call(SYS_CLOSE, file, 0, 0);
  for (long i = 0; i < count; i++)
    if (pairs[i][0] == kind) return pairs[i][1];
  return 0;
}
