#include <stdarg.h>
#include <stdio.h>

#include "messages.h"

#ifdef _WIN32 /* The C runtime's DLL has only this of the printf family. */
#define vsnprintf(text, size, format, values) \
  __stdio_common_vsprintf(_CRT_INTERNAL_PRINTF_STANDARD_SNPRINTF_BEHAVIOR, text, size, format, NULL, values)
#endif

void add(line *to, const char *format, ...) {
  const size_t length = strlen(to->text);
  va_list values;
  va_start(values, format);
  vsnprintf(to->text + length, sizeof to->text - 1 - length, format, values);
  va_end(values);
}

void say(const char *format, ...) {
  line whole = {NAME ": "};
  va_list values;
  va_start(values, format);
  vsnprintf(whole.text + strlen(whole.text), sizeof whole.text - sizeof NAME ": ", format, values);
  va_end(values);
  memcpy(whole.text + strlen(whole.text), "\n", 2);
  write_line(whole.text);
}

void *needed(void *memory) {
  if (memory) return memory;
  say("out of memory");
  abort();
}
