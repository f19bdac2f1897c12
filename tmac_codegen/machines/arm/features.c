/* What this CPU can run. It is compiled for the plainest CPU of its kind, as is all but the kernels. */
#include "catalogue.h"

#ifndef _WIN32
static uint32_t usable(uint32_t found) {
  return found & HAS_SME && has_our_streaming_length() ? found : found & ~(uint32_t)(HAS_SME | HAS_SME2);
}
#endif

#ifdef __APPLE__
int sysctlbyname(const char *name, void *value, size_t *size, void *new_value, size_t new_size);

static uint32_t has(const char *name, uint32_t feature) {
  int value = 0;
  size_t size = sizeof value;
  return !sysctlbyname(name, &value, &size, 0, 0) && value ? feature : 0;
}

uint32_t tmac_cpu_features(uint32_t wanted) {
  return usable(wanted & (HAS_ASIMD | has("hw.optional.arm.FEAT_DotProd", HAS_ASIMDDP) |
                          has("hw.optional.arm.FEAT_I8MM", HAS_I8MM) | has("hw.optional.arm.FEAT_SME", HAS_SME) |
                          has("hw.optional.arm.FEAT_SME2", HAS_SME2)));
}
#elif defined(_WIN32)
enum { PF_ARM_V82_DP = 43, PF_ARM_V82_I8MM = 66 };
__declspec(dllimport) int IsProcessorFeaturePresent(unsigned long feature);

uint32_t tmac_cpu_features(uint32_t wanted) {
  return wanted & (HAS_ASIMD | (IsProcessorFeaturePresent(PF_ARM_V82_DP) ? HAS_ASIMDDP : 0) |
                   (IsProcessorFeaturePresent(PF_ARM_V82_I8MM) ? HAS_I8MM : 0));
}
#else
#include "auxv.h"

enum { SYS_UNAME = 160, NAME_BYTES = 65, RELEASE = 2 };

static long system_call(long number, long first, long second, long third) {
  register long x0 __asm__("x0") = first, x1 __asm__("x1") = second, x2 __asm__("x2") = third, x8 __asm__("x8") = number;
  __asm__ volatile("svc 0" : "+r"(x0) : "r"(x1), "r"(x2), "r"(x8) : "memory");
  return x0;
}

/* Reading a feature register traps. From release 4.11 Linux answers with what all cores have; before, it kills. */
static int may_read_registers(void) {
  char names[6][NAME_BYTES];
  if (system_call(SYS_UNAME, (long)names, 0, 0)) return 0;
  int major = 0, minor = 0;
  const char *at = names[RELEASE];
  for (; *at >= '0' && *at <= '9'; at++) major = 10 * major + *at - '0';
  for (at++; *at >= '0' && *at <= '9'; at++) minor = 10 * minor + *at - '0';
  return major > 4 || (major == 4 && minor >= 11);
}

/* For a system that gives an older release, as gVisor does. */
static uint32_t listed_features(void) {
  const uint64_t first = auxiliary_value(AT_HWCAP), second = auxiliary_value(AT_HWCAP2);
  return (first >> 20 & 1 ? HAS_ASIMDDP : 0) | (second >> 13 & 1 ? HAS_I8MM : 0) | (second >> 23 & 1 ? HAS_SME : 0) |
         (second >> 37 & 1 ? HAS_SME2 : 0);
}

/* Linux shows SME only if it also saves its state. */
static uint32_t features_in_registers(void) {
  uint64_t first, second, units;
  __asm__ volatile("mrs %0, ID_AA64ISAR0_EL1\n mrs %1, ID_AA64ISAR1_EL1\n mrs %2, ID_AA64PFR1_EL1"
                   : "=r"(first), "=r"(second), "=r"(units));
  const int sme = units >> 24 & 15;
  return (first >> 44 & 15 ? HAS_ASIMDDP : 0) | (second >> 52 & 15 ? HAS_I8MM : 0) | (sme ? HAS_SME : 0) |
         (sme >= 2 ? HAS_SME2 : 0);
}

uint32_t tmac_cpu_features(uint32_t wanted) {
  if (wanted == HAS_ASIMD) return wanted;
  return usable(wanted & (HAS_ASIMD | (may_read_registers() ? features_in_registers() : listed_features())));
}
#endif
