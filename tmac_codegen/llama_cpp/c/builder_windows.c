#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include "builder.h"

enum { LONGEST_COMMAND = 32767 };

static wchar_t *append(wchar_t *command, const char *text) {
  const int length = (int)wcslen(command);
  if (!MultiByteToWideChar(CP_UTF8, 0, text, -1, command + length, LONGEST_COMMAND - length)) command[length] = 0;
  return command;
}

static wchar_t *new_text(const char *text) { return append(needed(calloc(LONGEST_COMMAND, sizeof(wchar_t))), text); }

/* A block of texts, which ends with an empty one. */
static wchar_t *builders_variables(void) {
  static const wchar_t PREFIX[] = L"" FOR_BUILDER;
  const size_t skipped = COUNT(PREFIX) - 1;
  wchar_t *all = GetEnvironmentStringsW(), *end = all;
  while (*end) end += wcslen(end) + 1;
  wchar_t *own = needed(calloc((size_t)(end - all) + 2, sizeof *own)), *next = own;
  for (const wchar_t *each = all; *each; each += wcslen(each) + 1) {
    if (wcslen(each) <= skipped || memcmp(each, PREFIX, skipped * sizeof *each)) continue;
    const size_t count = wcslen(each + skipped) + 1;
    memcpy(next, each + skipped, count * sizeof *next);
    next += count;
  }
  FreeEnvironmentStringsW(all);
  return own;
}

/* The system closes a job when this process ends, however it does. */
static void wait_for(HANDLE process) {
  const HANDLE job = CreateJobObjectW(NULL, NULL);
  JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits = {.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE};
  SetInformationJobObject(job, JobObjectExtendedLimitInformation, &limits, sizeof limits);
  AssignProcessToJobObject(job, process);
  WaitForSingleObject(process, INFINITE);
  CloseHandle(job);
}

/* No path or workload has a quote in it, or ends with a backslash. */
void run_builder(char *python, char *path, char *workloads) {
  const char *const parts[] = {python, "\" -Pm " BUILDER " 0 kernels \"", path, "\" \"", workloads, "\""};
  wchar_t *command = new_text("\""), *variables = builders_variables();
  for (size_t i = 0; i < COUNT(parts); i++) append(command, parts[i]);

  SECURITY_ATTRIBUTES inherited = {.nLength = sizeof inherited, .bInheritHandle = TRUE};
  const HANDLE self = GetCurrentProcess();
  const HANDLE nothing = CreateFileW(L"NUL", GENERIC_READ | GENERIC_WRITE, FILE_SHARE_READ | FILE_SHARE_WRITE, &inherited, OPEN_EXISTING, 0, NULL);
  HANDLE errors;
  const bool has_errors = DuplicateHandle(self, GetStdHandle(STD_ERROR_HANDLE), self, &errors, 0, TRUE, DUPLICATE_SAME_ACCESS);
  STARTUPINFOW streams = {.cb = sizeof streams, .dwFlags = STARTF_USESTDHANDLES,
                          .hStdInput = nothing, .hStdOutput = nothing, .hStdError = has_errors ? errors : nothing};
  const DWORD flags = CREATE_UNICODE_ENVIRONMENT | (has_errors ? 0 : CREATE_NO_WINDOW);
  PROCESS_INFORMATION child;
  if (CreateProcessW(NULL, command, NULL, NULL, TRUE, flags, variables, NULL, &streams, &child)) {
    wait_for(child.hProcess);
    CloseHandle(child.hThread);
    CloseHandle(child.hProcess);
  } else {
    say("can't start %s to build the kernels: error %d", python, (int)GetLastError());
  }
  if (has_errors) CloseHandle(errors);
  CloseHandle(nothing);
  free(variables);
  free(command);
}

void *open_library(const char *path) {
  wchar_t *wide = new_text(path);
  void *library = LoadLibraryW(wide);
  free(wide);
  return library;
}

static SRWLOCK turn = SRWLOCK_INIT;
void begin_turn(void) { AcquireSRWLockExclusive(&turn); }
void end_turn(void) { ReleaseSRWLockExclusive(&turn); }
