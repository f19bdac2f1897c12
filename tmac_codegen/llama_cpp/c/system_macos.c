#include <libproc.h>
#include <mach-o/dyld.h>
#include <mach/mach.h>
#include <sys/mman.h>
#include <unistd.h>

#include "system.h"

void write_line(const char *line) { (void)!write(STDERR_FILENO, line, strlen(line)); }
int cores(void) { return (int)sysconf(_SC_NPROCESSORS_ONLN); }
void add_processor_details(char *, size_t) {}

void *function_anywhere(const char *name) {
  void *found = NULL;
  for (uint32_t i = 0; !found && i < _dyld_image_count(); i++) {
    const char *path = _dyld_get_image_name(i);
    if (path) found = function_at_path(path, name);
  }
  return found;
}

/* ---- Mapped files ---- */

/* For an address in no region, the system describes the next one. */
static span file_region(const void *data, struct proc_regionwithpathinfo *info) {
  if (proc_pidinfo(getpid(), PROC_PIDREGIONPATHINFO, (uintptr_t)data, info, sizeof *info) != sizeof *info) return (span){0};
  const span region = {(char *)info->prp_prinfo.pri_address, info->prp_prinfo.pri_size};
  const bool is_file = info->prp_vip.vip_path[0] && info->prp_prinfo.pri_protection == VM_PROT_READ;
  return is_file && holds(region, data, 1) ? region : (span){0};
}

span mapping_around(const void *data) {
  struct proc_regionwithpathinfo info;
  return file_region(data, &info);
}

char *map_again(const void *data, size_t size, span *mapping) {
  const span first = pages_over(data, size);
  vm_address_t start = 0;
  vm_prot_t now, at_most;
  if (vm_remap(mach_task_self(), &start, first.size, 0, VM_FLAGS_ANYWHERE, mach_task_self(), (vm_address_t)first.start,
               false, &now, &at_most, VM_INHERIT_SHARE))
    return NULL;
  *mapping = (span){(char *)start, first.size};
  return mapping->start + ((const char *)data - first.start);
}

void fetch_mapped(const void *data, size_t size) {
  const span all = pages_over(data, size);
  madvise(all.start, all.size, MADV_WILLNEED);
}

/* ---- How much memory there is ---- */

/* A region is wired as a whole, or not at all. */
int64_t locked_bytes(span file) {
  struct proc_regionwithpathinfo info;
  return file_region(file.start, &info).start && info.prp_prinfo.pri_user_wired_count ? (int64_t)file.size : 0;
}

int64_t free_addresses(void) { return INT64_MAX; }

/* Files' pages make way. Those that were read ahead are counted among both them and the free ones. */
int64_t free_memory(void) {
  vm_statistics64_data_t counts;
  mach_msg_type_number_t size = HOST_VM_INFO64_COUNT;
  if (host_statistics64(mach_host_self(), HOST_VM_INFO64, (host_info64_t)&counts, &size)) return 0;
  const int64_t spare = (int64_t)counts.free_count - counts.speculative_count + counts.purgeable_count;
  return (spare + counts.external_page_count) * (int64_t)vm_kernel_page_size;
}
