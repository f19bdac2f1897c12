/* Windows 10 and later. */
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include <psapi.h>

#include "system.h"

enum { PAGE = 4096, MAPPING_UNIT = 1 << 16, LONGEST_PATH = 4096, MOST_LIBRARIES = 2048, MOST_ITEMS = 16 };

/* A program with windows has no standard error. */
void write_line(const char *line) {
  DWORD written;
  if (!WriteFile(GetStdHandle(STD_ERROR_HANDLE), line, (DWORD)strlen(line), &written, NULL)) OutputDebugStringA(line);
}

int cores(void) { return (int)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS); }
uintptr_t this_thread(void) { return GetCurrentThreadId(); }
void give_way(void) { SwitchToThread(); }

void add_processor_details(char *, size_t) {}

typedef struct {
  wchar_t text[LONGEST_PATH];
} wide;

static wide widened(const char *text) {
  wide made;
  if (!MultiByteToWideChar(CP_UTF8, 0, text, -1, made.text, LONGEST_PATH)) *made.text = 0;
  return made;
}

bool add_variable(char *text, size_t size, const char *name) {
  wide value;
  const DWORD length = GetEnvironmentVariableW(widened(name).text, value.text, LONGEST_PATH);
  char *end = text + strlen(text);
  if (length && length < LONGEST_PATH && WideCharToMultiByte(CP_UTF8, 0, value.text, -1, end, (int)(text + size - end), NULL, NULL))
    return true;
  *end = 0;
  return false;
}

/* ---- Small files ---- */

static HANDLE open_file(const wchar_t *path, DWORD access, DWORD creation) {
  return CreateFileW(path, access, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, NULL, creation, FILE_ATTRIBUTE_NORMAL, NULL);
}

void make_folder(const char *path) { CreateDirectoryW(widened(path).text, NULL); }

void read_text(const char *path, char *text, size_t size) {
  const HANDLE file = open_file(widened(path).text, GENERIC_READ, OPEN_EXISTING);
  if (file == INVALID_HANDLE_VALUE) return;
  ReadFile(file, text, (DWORD)size - 1, &(DWORD){0}, NULL);
  CloseHandle(file);
}

void write_text(const char *path, const char *text) {
  const HANDLE file = open_file(widened(path).text, GENERIC_WRITE, CREATE_ALWAYS);
  if (file == INVALID_HANDLE_VALUE) return;
  WriteFile(file, text, (DWORD)strlen(text), &(DWORD){0}, NULL);
  CloseHandle(file);
}

/* ---- Libraries ---- */

void *library_at(const void *address) {
  HMODULE found;
  return GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN, address, &found) ? found : NULL;
}

static const IMAGE_NT_HEADERS *headers_of(const char *library) {
  return (const IMAGE_NT_HEADERS *)(library + ((const IMAGE_DOS_HEADER *)library)->e_lfanew);
}

static void *own_function(HMODULE library, const char *name) { return library ? (void *)GetProcAddress(library, name) : NULL; }

void *function_in(void *library, const char *name) {
  void *found = own_function(library, name);
  if (found || !library) return found;
  const DWORD list = headers_of(library)->OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_IMPORT].VirtualAddress;
  for (const IMAGE_IMPORT_DESCRIPTOR *each = (void *)((char *)library + list); list && !found && each->Name; each++)
    found = own_function(GetModuleHandleA((char *)library + each->Name), name);
  return found;
}

void *function_anywhere(const char *name) {
  HMODULE all[MOST_LIBRARIES];
  DWORD size = 0;
  K32EnumProcessModules(GetCurrentProcess(), all, sizeof all, &size);
  void *found = NULL;
  for (int64_t i = 0; !found && i < least(size / sizeof *all, MOST_LIBRARIES); i++) found = own_function(all[i], name);
  return found;
}

/* Each C runtime may have a heap of its own. One that is linked in statically has the process's, as ours does. */
void *allocate_for(void *library, size_t size) {
  void *(*its_own)(size_t) = (void *(*)(size_t))function_in(library, "malloc");
  return its_own ? its_own(size) : malloc(size);
}

/* Any three words may be taken for a vector's begin, end and capacity, so the first is followed with care. */
static bool is_vector_of(const uintptr_t *words, void *const *items, size_t size) {
  void *found[MOST_ITEMS];
  return size <= sizeof found && words[1] - words[0] == size && words[2] - words[1] <= sizeof found &&
         ReadProcessMemory(GetCurrentProcess(), (void *)words[0], found, size, NULL) && !memcmp(found, items, size);
}

void *find_vector(void *library, void *const *items, size_t count) {
  const IMAGE_NT_HEADERS *headers = headers_of(library);
  const IMAGE_SECTION_HEADER *section = IMAGE_FIRST_SECTION(headers);
  void *found = NULL;
  for (int left = headers->FileHeader.NumberOfSections; left--; section++) {
    if (!(section->Characteristics & IMAGE_SCN_MEM_WRITE)) continue;
    uintptr_t *words = (uintptr_t *)((char *)library + section->VirtualAddress);
    for (size_t i = 0; i + 3 <= section->Misc.VirtualSize / sizeof *words; i++) {
      if (!is_vector_of(words + i, items, count * sizeof *items)) continue;
      if (found) return NULL;
      found = words + i;
    }
  }
  return found;
}

/* ---- Memory ---- */

span reserve(size_t size) {
  size = round_up(size, HUGE_PAGE) + HUGE_PAGE;
  return (span){VirtualAlloc(NULL, size, MEM_RESERVE, PAGE_READWRITE), size};
}

bool commit(void *data, size_t size) { return VirtualAlloc(data, size, MEM_COMMIT, PAGE_READWRITE); }

void unmap(span memory) {
  if (memory.start && !VirtualFree(memory.start, 0, MEM_RELEASE)) UnmapViewOfFile(memory.start);
}

int lock_in_memory(const void *data, size_t size) { return VirtualLock((void *)data, size) ? 0 : (int)GetLastError(); }
int64_t free_addresses(void) { return INT64_MAX; }

/* llama.cpp locks a file from its start, and only a page that is locked can be unlocked. */
int64_t locked_bytes(span file) {
  if (!file.start || !VirtualUnlock(file.start, 1)) return 0;
  VirtualLock(file.start, 1);
  return (int64_t)file.size;
}

int64_t free_memory(void) {
  MEMORYSTATUSEX status = {.dwLength = sizeof status};
  return GlobalMemoryStatusEx(&status) ? least((int64_t)status.ullAvailPhys, (int64_t)status.ullAvailPageFile) : 0;
}

/* ---- Mapped files ---- */

/* The file's size goes to `whole`. A `size` of 0 is all of it. */
static char *map_part(const wchar_t *path, uint64_t offset, size_t size, size_t *whole) {
  const HANDLE file = open_file(path, GENERIC_READ, OPEN_EXISTING);
  if (file == INVALID_HANDLE_VALUE) return NULL;
  LARGE_INTEGER length = {0};
  const HANDLE mapping = GetFileSizeEx(file, &length) ? CreateFileMappingW(file, NULL, PAGE_READONLY, 0, 0, NULL) : NULL;
  char *start = mapping ? MapViewOfFile(mapping, FILE_MAP_READ, (DWORD)(offset >> 32), (DWORD)offset, size) : NULL;
  if (mapping) CloseHandle(mapping);
  CloseHandle(file);
  *whole = (size_t)length.QuadPart;
  return start;
}

span map_file(const char *path) {
  span file = {0};
  file.start = map_part(widened(path).text, 0, 0, &file.size);
  return file;
}

span map_file_beside(const void *address, const char *name) {
  wchar_t path[LONGEST_PATH];
  size_t length = GetModuleFileNameW(library_at(address), path, LONGEST_PATH);
  if (!length || length + (name ? strlen(name) : 0) >= LONGEST_PATH) return (span){0};
  while (name && length && path[length - 1] != L'\\') length--;
  while (name && (path[length++] = (wchar_t)*name++)) continue;
  span file = {0};
  file.start = map_part(path, 0, 0, &file.size);
  return file;
}

span mapping_around(const void *data) {
  MEMORY_BASIC_INFORMATION info;
  if (!VirtualQuery(data, &info, sizeof info) || info.Type != MEM_MAPPED || info.Protect != PAGE_READONLY) return (span){0};
  return (span){info.AllocationBase, (size_t)((char *)info.BaseAddress + info.RegionSize - (char *)info.AllocationBase)};
}

/* The system gives a view's file but not its offset, so the view must be as long as the file, as llama.cpp's is. */
char *map_again(const void *data, size_t size, span *mapping) {
  static const wchar_t ROOT[] = L"\\\\?\\GLOBALROOT"; /* before the kernel's own name for a file */
  wchar_t path[COUNT(ROOT) + LONGEST_PATH];
  memcpy(path, ROOT, sizeof ROOT);
  const span view = mapping_around(data);
  if (!view.start || !K32GetMappedFileNameW(GetCurrentProcess(), view.start, path + COUNT(ROOT) - 1, LONGEST_PATH)) return NULL;
  const size_t offset = (size_t)((const char *)data - view.start), before = offset % MAPPING_UNIT;
  size_t whole = 0;
  const span again = {map_part(path, offset - before, before + size, &whole), before + size};
  if (!again.start || whole > view.size) {
    unmap(again);
    return NULL;
  }
  *mapping = again;
  return again.start + before;
}

void fetch_mapped(const void *data, size_t size) {
  PrefetchVirtualMemory(GetCurrentProcess(), 1, &(WIN32_MEMORY_RANGE_ENTRY){(void *)data, size}, 0);
}

/* Unlocking pages that aren't locked takes them out of the working set. */
void release_mapped(const void *data, size_t size, bool) {
  const uintptr_t start = round_up((uintptr_t)data, PAGE), end = ((uintptr_t)data + size) / PAGE * PAGE;
  if (start < end) VirtualUnlock((void *)start, end - start);
}
