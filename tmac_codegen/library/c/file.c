/* The index of a file of packed weights. runtime/store.py writes it, always in this order:
 *
 *   length | {"__metadata__": {"tmac": "OURS"}, "NAME/packed": {...}, "NAME/bias": {...}, ...} | the tensors, end to end
 *   OURS is {"format_version": 2, "layouts": {"ID": {...}, ...}, "layers": {"NAME": {...}, ...}, "checksum": "..."}
 *
 * The last checksum is over the layers in sorted order, which would take memory to verify. Each fact has another
 * witness: a layout hashes to its id, a name is there twice, and the shape and id are in the weights' own header. */
#include "sha256.h"
#include "stored.h"

enum { LATEST_VERSION = 4, MOST_KEYS = 16, LONGEST_KEY = 16, DEEPEST = 3 };

typedef struct __attribute__((may_alias)) {
  const char *layouts, *layers, *tensors, *index_end; /* `layouts` is NULL unless the file is open */
  const uint8_t *end;
} sections;

_Static_assert(sizeof(sections) <= sizeof((tmac_file *)0)->internal, "the sections must fit");

/* ---- Layouts ---- */

static void hash_words(sha256 *hash, const char *words) {
  while (*words) sha256_add(hash, *words++);
}

static void hash_as_written(sha256 *hash, text t, const char *stop) {
  while (t.at < stop) sha256_add(hash, take(&t));
}

static int sorts_before(text a, text b) {
  for (int i = 0; i < LONGEST_KEY && peek(&a) == peek(&b); i++) take(&a), take(&b);
  return peek(&a) < peek(&b);
}

/* As `Layout.id` does: with each object's keys sorted, and without the layout's name. */
static void hash_value(sha256 *hash, text *t, int depth) {
  text members[MOST_KEYS];
  int count = 0;
  if (depth <= DEEPEST && accept(t, "[")) {
    for (hash_words(hash, "["); !t->failed && !accept(t, "]");) {
      if (count) expect(t, ", "), hash_words(hash, ", ");
      count = 1, hash_value(hash, t, depth + 1);
    }
    hash_words(hash, "]");
  } else if (depth <= DEEPEST && accept(t, "{")) {
    do {
      int place = count++;
      for (; place && sorts_before(*t, members[place - 1]); place--) members[place] = members[place - 1];
      members[place] = *t, skip_value(t);
    } while (count < MOST_KEYS && accept(t, ", "));
    for (int i = 0, whole = expect(t, "}"); whole && i < count; i++) {
      text member = members[i];
      hash_words(hash, i ? ", " : "{");
      if (!depth && accept(&member, "\"name\": ")) {
        hash_words(hash, "\"name\": \"\"");
        continue;
      }
      skip_string(&member);
      if (expect(&member, ": ")) hash_as_written(hash, members[i], member.at), hash_value(hash, &member, depth + 1);
      if (member.failed) fail(t);
    }
    hash_words(hash, "}");
  } else {
    const text start = *t;
    skip_value(t);
    if (!t->failed) hash_as_written(hash, start, t->at);
  }
}

static uint64_t take_id(text *t) {
  expect(t, "\"");
  const uint64_t id = take_digits(t, 16, 16);
  return expect(t, "\""), id;
}

static void check_layouts(text *t) {
  for (int first = 1; !t->failed && !accept(t, "}"); first = 0) {
    if (!first) expect(t, ", ");
    const uint64_t id = take_id(t);
    sha256 hash;
    sha256_start(&hash), expect(t, ": "), hash_value(&hash, t, 0);
    if (sha256_finish(&hash) != id) fail(t);
  }
}

static const char *find_layout(const sections *file, uint64_t id) {
  text t = {file->layouts, file->index_end, 1, 0};
  do {
    if (take_id(&t) == id && expect(&t, ": ")) return t.at;
    skip_value(&t);
  } while (accept(&t, ", "));
  return 0;
}

/* ---- Layers ---- */

/* If the next tensor is this part of the layer, takes it and returns its bytes. `part` runs up to the tensor's length. */
static const uint8_t *take_tensor(const sections *file, text *t, location *at, const char *part, int item_bytes,
                                  int64_t *size) {
  text name = {at->name, at->next_layer, 1, 0}, rest = *t;
  expect(&rest, ", \""), take(&name);
  for (int c, escaped = 0; (c = take(&name)) != END && (escaped || c != '"'); escaped = !escaped && c == '\\')
    if (take(&rest) != c) return 0;
  if (!accept(&rest, part)) return 0;
  const uint8_t *data = at->next_data;
  const int64_t start = data - (const uint8_t *)file->index_end;
  *size = item_bytes * take_number(&rest, "", 1, (file->end - data) / item_bytes);
  take_number(&rest, "], \"data_offsets\": [", start, start), take_number(&rest, ", ", start + *size, start + *size);
  if (!expect(&rest, "]}") || *size % ALIGNMENT) return fail(t), (const uint8_t *)0;
  t->at = rest.at, at->next_data += *size;
  return data;
}

/* Moves on to the next layer, and reads all that the two lists say of it. */
static int advance(const sections *file, tmac_stored *stored) {
  location *at = (location *)stored->internal;
  text layer = {at->next_layer, file->index_end, 1, 0}, tensor = {at->next_tensor, file->index_end, 0, 0};
  if (peek(&layer) == '}') return TMAC_ERROR_NO_LAYER;
  if (layer.at != file->layers) expect(&layer, ", ");
  at->name = layer.at, skip_string(&layer);
  stored->outputs = take_number(&layer, ": {\"outputs\": ", 1, MAX_WIDTH);
  stored->inputs = take_number(&layer, ", \"inputs\": ", 1, MAX_WIDTH);
  expect(&layer, ", \"layout\": "), at->layout_id = take_id(&layer);
  at->crc = (uint32_t)take_number(&layer, ", \"crc32\": ", 0, UINT32_MAX);
  if (!expect(&layer, "}")) return TMAC_ERROR_DAMAGED;
  at->next_layer = layer.at;
  int64_t packed = 0, bias = 0, order = 0;
  stored->packed = take_tensor(file, &tensor, at, "/packed\": {\"dtype\": \"U8\", \"shape\": [", 1, &packed);
  at->bias = take_tensor(file, &tensor, at, "/bias\": {\"dtype\": \"F32\", \"shape\": [", 4, &bias);
  at->order = take_tensor(file, &tensor, at, "/order\": {\"dtype\": \"I32\", \"shape\": [", 4, &order);
  stored->packed_size = (size_t)packed, at->next_tensor = tensor.at;
  if (tensor.failed || !stored->packed || (at->bias && bias != aligned_size(4 * stored->outputs)) ||
      (at->order && order != aligned_size(4 * stored->inputs)))
    return TMAC_ERROR_DAMAGED;
  return TMAC_OK;
}

static void rewind_to_start(const sections *file, tmac_stored *stored) {
  location *at = (location *)stored->internal;
  at->next_layer = file->layers, at->next_tensor = file->tensors, at->index_end = file->index_end;
  at->next_data = (const uint8_t *)file->index_end, at->layout = 0, at->layout_id = 0;
}

/* Adds what the layout and the weights' header say. */
static int describe(const sections *file, tmac_stored *stored) {
  location *at = (location *)stored->internal;
  header head; /* the file may not be aligned for one */
  for (size_t i = 0; i < sizeof head; i++) ((uint8_t *)&head)[i] = ((const uint8_t *)stored->packed)[i];
  if (head.magic != PACKED_MAGIC || head.version != PACKED_VERSION || head.layout != at->layout_id ||
      head.outputs != stored->outputs || head.inputs != stored->inputs)
    return TMAC_ERROR_DAMAGED;
  at->zero = head.zero;
  if (!at->layout && !(at->layout = find_layout(file, at->layout_id))) return TMAC_ERROR_DAMAGED;
  text t = {at->layout, file->index_end, 1, 0};
  skip_to_format(&t);
  size_t length = 0;
  while (length + 1 < sizeof stored->format && peek(&t) != '"') stored->format[length++] = (char)take(&t);
  stored->format[length] = 0;
  return expect(&t, "\"") ? TMAC_OK : TMAC_ERROR_DAMAGED;
}

/* So that a failure leaves nothing that could be loaded. */
static int kept_unless(int error, tmac_stored *stored) {
  if (error && stored) ((location *)stored->internal)->name = 0;
  return error;
}

static const sections *sections_of(const tmac_file *file) {
  return file && ((const sections *)file->internal)->layouts ? (const sections *)file->internal : 0;
}

static int read_index(text index, sections *found, int64_t *layers) {
  expect(&index, "{\"__metadata__\": {\"tmac\": \"");
  text ours = {index.at, index.end, 1, 0};
  if (take_number(&ours, "{\"format_version\": ", 1, INT32_MAX) > LATEST_VERSION) return TMAC_ERROR_VERSION;
  expect(&ours, ", \"layouts\": {"), found->layouts = ours.at;
  check_layouts(&ours), expect(&ours, ", \"layers\": ");
  if (peek(&ours) != '{') return TMAC_ERROR_DAMAGED;
  found->layers = ours.at + 1, skip_value(&ours);
  expect(&ours, ", \"checksum\": "), skip_string(&ours), expect(&ours, "}");
  index.at = ours.at;
  if (!expect(&index, "\"}")) return TMAC_ERROR_DAMAGED;
  found->tensors = index.at;

  tmac_stored each;
  int error;
  for (rewind_to_start(found, &each); !(error = advance(found, &each));) ++*layers;
  if (error != TMAC_ERROR_NO_LAYER || location_of(&each)->next_data != found->end) return TMAC_ERROR_DAMAGED;
  index.at = location_of(&each)->next_tensor;
  for (expect(&index, "}"); index.at != index.end && *index.at == ' ';) index.at++;
  return index.failed || index.at != index.end ? TMAC_ERROR_DAMAGED : TMAC_OK;
}

int tmac_file_open(const void *data, size_t size, tmac_file *file) {
  if (!file) return TMAC_ERROR_ARGUMENT;
  sections *found = (sections *)file->internal;
  file->layers = 0, found->layouts = 0;
  if (!data) return TMAC_ERROR_ARGUMENT;
  if ((uintptr_t)data % 4) return TMAC_ERROR_ALIGNMENT;
  if (size < 8) return TMAC_ERROR_DAMAGED;
  const loose_u32 *length = data;
  if (length[1] || length[0] > size - 8 || (length[0] + 8) % ALIGNMENT) return TMAC_ERROR_DAMAGED;
  const char *index = (const char *)data + 8;
  found->index_end = index + length[0], found->end = (const uint8_t *)data + size;
  const int error = read_index((text){index, found->index_end, 0, 0}, found, &file->layers);
  if (error) file->layers = 0, found->layouts = 0;
  return error;
}

int tmac_file_next(const tmac_file *file, const tmac_stored *previous, tmac_stored *stored) {
  const sections *open = sections_of(file);
  if (!open || !stored || (previous && (!is_stored(previous) || location_of(previous)->index_end != open->index_end)))
    return kept_unless(TMAC_ERROR_ARGUMENT, stored);
  location *at = (location *)stored->internal;
  if (previous)
    for (size_t i = 0; i < sizeof *at; i++) ((uint8_t *)at)[i] = ((const uint8_t *)previous->internal)[i];
  else
    rewind_to_start(open, stored);
  const uint64_t layout_before = at->layout_id;
  const int error = advance(open, stored);
  if (at->layout_id != layout_before) at->layout = 0;
  return kept_unless(error ? error : describe(open, stored), stored);
}

/* ---- Names ---- */

static text name_of(const tmac_stored *stored) {
  text name = {location_of(stored)->name, location_of(stored)->next_layer, 1, 0};
  return take(&name), name;
}

static int is_named(const tmac_stored *stored, const char *wanted) {
  text name = name_of(stored);
  for (int64_t bytes; (bytes = take_character(&name)) != END;) {
    do {
      if (!*wanted || (uint8_t)*wanted++ != (uint8_t)bytes) return 0;
    } while (bytes >>= 8);
  }
  return !*wanted;
}

int tmac_file_find(const tmac_file *file, const char *name, tmac_stored *stored) {
  const sections *open = sections_of(file);
  if (!open || !name || !stored) return kept_unless(TMAC_ERROR_ARGUMENT, stored);
  int error;
  rewind_to_start(open, stored);
  while (!(error = advance(open, stored)) && !is_named(stored, name)) continue;
  return kept_unless(error ? error : describe(open, stored), stored);
}

size_t tmac_stored_name(const tmac_stored *stored, char *into, size_t size) {
  size_t length = 0;
  if (is_stored(stored)) {
    text name = name_of(stored);
    for (int64_t bytes; (bytes = take_character(&name)) != END;) {
      do {
        if (++length < size && into) into[length - 1] = (char)bytes;
      } while (bytes >>= 8);
    }
  }
  if (size && into) into[length < size ? length : size - 1] = 0;
  return length;
}
