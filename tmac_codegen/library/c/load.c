/* Gives a layer its weights from a file: in place, or repacked from the layout that the file describes.
 *
 *   room   packed weights | the stored layout's tables | one unpacked row for each thread
 */
#include "checksums.h"
#include "description.h"
#include "unpack.h"

typedef struct {
  const tmac_layer *layer;
  const void *from; /* the stored weights */
  description stored;
  int64_t stored_block_bytes, tasks;
  float zero;
  uint8_t *packed, *rows;
  int error;
} repacking;

static int64_t tasks_of(const tmac_layer *layer) { return least(layer->threads, blocks_of(layer)); }
static int64_t subs_of(const tmac_layer *layer) {
  return layout_of(layer)->super_group ? ceil_div(layer->inputs, layout_of(layer)->group) : 0;
}

/* Scales, zeros and offsets; a codebook and a factor; sub-scales and sub-offsets; codes. */
static int64_t row_size(const tmac_layer *layer) {
  return aligned_size(4 * (3 * records_of(layer) + 256 + 1) + 2 * subs_of(layer) + layer->inputs);
}

/* Into the arrays that tmac_pack takes, laid out in `room`. */
static int unpack_row(const repacking *job, int64_t output, uint8_t *room, tmac_source *row) {
  const tmac_layer *layer = job->layer;
  const layout *l = &job->stored.layout;
  const int64_t records = records_of(layer);
  float *scales = (float *)room, *zeros = scales + records, *offsets = zeros + records, *codebook = offsets + records;
  float *factor = codebook + 256;
  uint8_t *sub_scales = (uint8_t *)(factor + 1), *sub_offsets = sub_scales + subs_of(layer), *codes = sub_offsets + subs_of(layer);
  row->codes = codes, row->scales = scales, row->zeros = l->zeros == CONSTANT ? 0 : zeros, row->zero = job->zero;
  row->offsets = l->offsets ? offsets : 0, row->sub_scales = sub_scales, row->sub_offsets = sub_offsets;
  row->codebook = codebook, row->factors = factor;

  cursor c = row_cursor(l, job->from, job->stored_block_bytes, output);
  for (int code = 0; code < 1 << l->bits; code++) codebook[code] = get_codebook(&c, code);
  *factor = get_real(&c, FACTORS);
  for (int64_t start = 0; start < layer->inputs; start += l->inputs, c.record++) {
    const int count = (int)least(l->inputs, layer->inputs - start);
    if (l->group || !c.record) {
      scales[c.record] = get_real(&c, SCALES);
      if (row->zeros) zeros[c.record] = get_zero(&c);
      if (row->offsets) offsets[c.record] = get_real(&c, OFFSETS);
    }
    for (int group = 0; l->super_group && group * l->group < count; group++) {
      *sub_scales++ = (uint8_t)get_sub(&c, SUB_SCALES, group);
      if (l->offsets) *sub_offsets++ = (uint8_t)get_sub(&c, SUB_OFFSETS, group);
    }
    for (int first = 0; first < count; first += WINDOW)
      if (get_codes(&c, first, (int)least(WINDOW, count - first), codes + start + first)) return TMAC_ERROR_VALUE;
  }
  return TMAC_OK;
}

static void repack_share(void *context, int64_t task) {
  repacking *job = context;
  const tmac_layer *layer = job->layer;
  const int64_t rows = layout_of(layer)->rows, blocks = blocks_of(layer);
  const int64_t first = blocks * task / job->tasks, last = blocks * (task + 1) / job->tasks;
  int error = TMAC_OK;
  for (int64_t output = first * rows; !error && output < least(last * rows, layer->outputs); output++) {
    tmac_source row;
    error = unpack_row(job, output, job->rows + task * row_size(layer), &row);
    if (!error) error = tmac_pack_row(layer, &row, 0, job->zero, job->packed, output);
  }
  if (error) __atomic_store_n(&job->error, error, __ATOMIC_RELAXED);
}

/* Whether the tensor is as long as these blocks, and it and its companions are the bytes that were written. */
static __attribute__((noinline)) int is_whole(const tmac_stored *stored, int64_t blocks, int64_t bytes_of_block) {
  if (bytes_of_block > (int64_t)stored->packed_size / blocks) return 0;
  const int64_t size = HEADER_BYTES + blocks * bytes_of_block;
  if (aligned_size(size) != (int64_t)stored->packed_size) return 0;
  const location *at = location_of(stored);
  uint32_t crc = crc_add(0, stored->packed, size);
  if (at->bias) crc = crc_add(crc, at->bias, 4 * stored->outputs);
  if (at->order) crc = crc_add(crc, at->order, 4 * stored->inputs);
  return crc == at->crc;
}

static int repack(const tmac_layer *layer, const tmac_stored *stored, uint8_t *room, tmac_pool *pool) {
  repacking job;
  const layout *from = &job.stored.layout;
  uint8_t *tables = room + aligned_size(tmac_packed_size(layer));
  if (!measure(stored, layout_of(layer), &job.stored) || !fill_tables(&job.stored, tables)) return TMAC_ERROR_DAMAGED;
  job.stored_block_bytes = from->head_bytes + ceil_div(layer->inputs, from->inputs) * from->record_bytes;
  if (!is_whole(stored, ceil_div(layer->outputs, from->rows), job.stored_block_bytes)) return TMAC_ERROR_DAMAGED;
  job.layer = layer, job.from = stored->packed, job.zero = location_of(stored)->zero;
  job.packed = room, job.rows = tables + tables_size(&job.stored), job.error = TMAC_OK;
  job.tasks = pool ? tasks_of(layer) : 1;
  if (!takes_zero(layout_of(layer), job.zero)) return TMAC_ERROR_VALUE;
  clear_header(room);
  if (job.tasks > 1)
    pool->run(pool, (int)job.tasks, repack_share, &job, job.tasks);
  else
    repack_share(&job, 0);
  if (!job.error) write_header((header *)room, layer, job.zero);
  return job.error;
}

static int is_for(const tmac_layer *layer, const tmac_stored *stored) {
  return layer->outputs == stored->outputs && layer->inputs == stored->inputs && answers_to(layer->internal[ENTRY], stored->format);
}

static int has_layout_of(const tmac_layer *layer, const tmac_stored *stored) {
  return layout_of(layer)->id == location_of(stored)->layout_id;
}

size_t tmac_load_size(const tmac_layer *layer, const tmac_stored *stored) {
  if (!is_found(layer) || !is_stored(stored) || !is_for(layer, stored)) return 0;
  const size_t packed = aligned_size(tmac_packed_size(layer));
  if (has_layout_of(layer, stored)) return (uintptr_t)stored->packed % ALIGNMENT ? packed : 0;
  description d;
  if (!measure(stored, layout_of(layer), &d)) return 0;
  return packed + tables_size(&d) + tasks_of(layer) * row_size(layer);
}

int tmac_load(tmac_layer *layer, const tmac_stored *stored, void *room, size_t room_size, tmac_pool *pool) {
  if (!is_found(layer) || !is_stored(stored)) return TMAC_ERROR_ARGUMENT;
  if (!is_for(layer, stored)) return TMAC_ERROR_LAYOUT;
  const size_t needed = tmac_load_size(layer, stored), size = tmac_packed_size(layer);
  int error = needed ? check_buffer(room, room_size, needed) : TMAC_OK;
  if (error) return error;
  if (!has_layout_of(layer, stored)) {
    error = needed ? repack(layer, stored, room, pool) : TMAC_ERROR_DAMAGED;
  } else if (!is_whole(stored, blocks_of(layer), block_bytes(layer))) {
    error = TMAC_ERROR_DAMAGED;
  } else if (needed) {
    for (size_t i = 0; i < size; i++) ((uint8_t *)room)[i] = ((const uint8_t *)stored->packed)[i];
  }
  const location *at = location_of(stored);
  return error ? error : tmac_bind(layer, needed ? room : stored->packed, size, (const float *)at->bias, (const int32_t *)at->order);
}
