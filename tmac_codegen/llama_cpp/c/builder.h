/* What kernels_on_demand.c alone asks of the operating system. */
#pragma once
#include "messages.h"

#define FOR_BUILDER "TMAC_RUN_BUILDER_" /* comes before the name of each of the builder's variables */
#define BUILDER "tmac_codegen.cli.behind_run"

/* Waits for it. The builder has the program's standard error, and none of its other streams or its variables. */
void run_builder(char *python, char *path, char *workloads);
void *open_library(const char *path);

/* One thread at a time, and the others sleep, since a build takes seconds. */
void begin_turn(void);
void end_turn(void);
