/* For system_posix.c, which has what Linux, Android and macOS share, and for the files of those systems. */
#pragma once
#include <unistd.h>

#include "system.h"

span pages_over(const void *data, size_t size);
void *function_at_path(const char *path, const char *name); /* if that library is loaded */
