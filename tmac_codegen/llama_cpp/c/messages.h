/* Lines for standard error. */
#pragma once
#include "system.h"

/* It is cut short if need be, with room left for its line's end. */
typedef struct {
  char text[2048];
} line;

__attribute__((format(printf, 2, 3))) void add(line *to, const char *format, ...);
__attribute__((format(printf, 1, 2))) void say(const char *format, ...);
void *needed(void *memory); /* returns it, or aborts if it is NULL */
