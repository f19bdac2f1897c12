/* Stands in for AMX on a CPU that has none: each tile instruction raises SIGILL, and this decodes and performs it.
 * It aborts wherever Intel's manual says that the instruction faults. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define REQUIRE(condition) \
  if (!(condition)) fprintf(stderr, "tile fault: %s\n", #condition), abort()

typedef struct {
  uint8_t palette, start_row, reserved[14];
  uint16_t width[16];
  uint8_t height[16];
} configuration;

static _Thread_local configuration now;
static _Thread_local uint8_t tiles[8][16][64];
_Atomic long products, configured_threads;

static void configure(const configuration *next) {
  static const configuration released;
  configured_threads += (next->palette != 0) - (now.palette != 0);
  now = next->palette ? *next : released;
  memset(tiles, 0, sizeof tiles);
  REQUIRE(now.palette <= 1 && !now.start_row && !memcmp(now.reserved, released.reserved, sizeof now.reserved));
  for (int t = 0; t < 16; t++)
    REQUIRE(now.width[t] <= (t < 8 ? 64 : 0) && now.height[t] <= 16 && !now.width[t] == !now.height[t]);
}

static int usable(int t) { return now.palette && t < 8 && now.height[t] && now.width[t] % 4 == 0; }

static void multiply(int c, int a, int b) {
  REQUIRE(usable(c) && usable(a) && usable(b) && c != a && c != b && a != b);
  REQUIRE(now.width[c] == now.width[b] && now.height[c] == now.height[a] && now.width[a] == 4 * now.height[b]);
  for (int m = 0; m < now.height[c]; m++)
    for (int n = 0; n < now.width[c]; n += 4) {
      int32_t sum;
      memcpy(&sum, &tiles[c][m][n], 4);
      for (int k = 0; k < now.width[a]; k++) sum += (int8_t)tiles[a][m][k] * tiles[b][k / 4][n + k % 4];
      memcpy(&tiles[c][m][n], &sum, 4);
    }
  products++;
}

static void perform(int signal, siginfo_t *info, void *context) {
  static const int order[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                              REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  enum { NONE, P66, PF3, PF2 };
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  const uint8_t *code = (const uint8_t *)registers[REG_RIP], *next = code + 5;
  REQUIRE(code[0] == 0xc4 && (code[1] & 31) == 2 && !(code[2] & 0x84)); /* VEX.128.0F38.W0 */
  const int prefix = code[2] & 3, third = ~code[2] >> 3 & 15, opcode = code[3], mode = code[4] >> 6;
  const int first = (code[4] >> 3 & 7) | (~code[1] >> 4 & 8), second = (code[4] & 7) | (~code[1] >> 2 & 8);

  uint8_t *address = 0;
  int64_t stride = 0; /* the scaled index, which tile loads and stores step by */
  const int has_index = mode != 3 && second % 8 == 4;
  if (mode != 3) {
    int base = second;
    if (has_index) {
      const int index = (*next >> 3 & 7) | (~code[1] >> 3 & 8);
      stride = index == 4 ? 0 : registers[order[index]] * (1 << (*next >> 6));
      base = (*next++ & 7) | (second & 8);
    }
    REQUIRE(mode || base % 8 != 5); /* no kernel has an absolute address */
    int32_t displacement = mode == 1 ? (int8_t)*next++ : 0;
    if (mode == 2) memcpy(&displacement, next, 4), next += 4;
    address = (uint8_t *)registers[order[base]] + displacement;
  }

  configuration given = {0};
  if (opcode == 0x49 && prefix == NONE) { /* LDTILECFG, or TILERELEASE */
    if (mode != 3) memcpy(&given, address + stride, sizeof given);
    configure(&given);
  } else if (opcode == 0x49 && prefix == P66) { /* STTILECFG */
    memcpy(address + stride, &now, sizeof now);
  } else if (opcode == 0x49 && prefix == PF2) { /* TILEZERO */
    REQUIRE(usable(first));
    memset(tiles[first], 0, sizeof tiles[first]);
  } else if (opcode == 0x4b && (prefix == PF2 || prefix == PF3)) { /* TILELOADD, TILESTORED */
    REQUIRE(usable(first) && has_index);
    for (int row = 0; row < now.height[first]; row++, address += stride)
      memcpy(prefix == PF2 ? tiles[first][row] : address, prefix == PF2 ? address : tiles[first][row], now.width[first]);
  } else {
    REQUIRE(opcode == 0x5e && prefix == PF3 && mode == 3); /* TDPBSUD */
    multiply(first, second, third);
  }
  registers[REG_RIP] = (greg_t)next;
}

__attribute__((constructor)) static void install(void) {
  sigaction(SIGILL, &(struct sigaction){.sa_sigaction = perform, .sa_flags = SA_SIGINFO}, NULL);
}
