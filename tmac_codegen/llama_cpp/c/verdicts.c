/* Each verdict is a small text file, in the folder of the kernels that raced. All but its last line say what it is
 * about, so one that is torn, of another CPU or ggml, or of another format version is not used, and the race is run again. */
#include "checksums.h"
#include "kernels.h"
#include "race.h"

enum { FORMAT_VERSION = 1 };

static const char *const ENDINGS[1 << HEATS] = {"nothing\n", "one token\n", "a prompt\n", "one token, a prompt\n"};

static bool add_folder_in(line *path, const char *variable, const char *rest) {
  line value = {0};
  if (!add_variable(value.text, sizeof value.text, variable)) return false;
  const bool is_in_home = !strncmp(value.text, "~/", 2) && add_variable(path->text, sizeof path->text, "HOME");
  add(path, "%s/%s", value.text + is_in_home, rest);
  return true;
}

void add_cache_folder(line *path) {
  if (add_folder_in(path, "TMAC" "_HOME", "cache")) return;
#if defined _WIN32
  add_folder_in(path, "LOCALAPPDATA", "tmac/tmac/Cache");
#elif defined __APPLE__
  add_folder_in(path, "HOME", "Library/Caches/tmac");
#elif defined __ANDROID__
  add_folder_in(path, "TMPDIR", "tmac");
#else
  if (!add_folder_in(path, "XDG_CACHE_HOME", "tmac")) add_folder_in(path, "HOME", ".cache/tmac");
#endif
}

/* Two builds of one version differ, so ggml is known by its library's bytes too. Inside an APK it has no file. */
static const char *this_machine(void) {
  static line known;
  if (*known.text) return known.text;
  const span library = map_file_beside(ggml.cpu, NULL);
  const char *(*commit_of)(void) = function_in(ggml.library, "ggml_commit");
  line details = {0};
  add_processor_details(details.text, sizeof details.text);
  add(&known, "cpu: %s, %08x\n", ggml.backend_dev_description(ggml.device), crc_add(0, details.text, strlen(details.text)));
  add(&known, "ggml: %s, %08x\n", commit_of ? commit_of() : "unknown", library.start ? crc_add(0, library.start, library.size) : 0);
  unmap(library);
  return known.text;
}

static bool locate(const char *name, line *path, line *heading) {
  add(heading, "verdict: %d\n%srace: %s\nthe second was clearly faster for: ", FORMAT_VERSION, this_machine(), name);
  if (!add_kernels_folder(path)) return false;
  add(path, "/verdicts/%08x.txt", crc_add(0, heading->text, strlen(heading->text)));
  return true;
}

bool read_verdict(const char *name, verdict *found) {
  line path = {0}, heading = {0}, text = {0};
  if (!locate(name, &path, &heading)) return false;
  read_text(path.text, text.text, sizeof text.text);
  const size_t length = strlen(heading.text);
  for (verdict each = 0; each < (verdict)COUNT(ENDINGS); each++)
    if (!strncmp(text.text, heading.text, length) && !strcmp(text.text + length, ENDINGS[each])) return *found = each, true;
  return false;
}

/* Where nothing can be written, each run has its own races. */
void write_verdict(const char *name, verdict found) {
  line path = {0}, text = {0};
  if (!locate(name, &path, &text)) return;
  add(&text, "%s", ENDINGS[found]);
  for (char *end = path.text + 1; *end; end++) {
    if (*end != '/' && *end != '\\') continue;
    const char separator = *end;
    *end = 0;
    make_folder(path.text);
    *end = separator;
  }
  write_text(path.text, text.text);
}
