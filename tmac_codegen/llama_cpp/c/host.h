/* The private side of ggml's CPU backend: its tables of functions (slots.c), and its extra buffer types (lists.c). */
#pragma once
#include "ggml.h"

enum { SLOTS = 24 }; /* more than any table has */

/* Where each entry lies in its table. Set once, as the plug-in joins. */
extern struct slots {
  int type_name, allocate, alignment, allocated_size, device, extra; /* in a buffer type */
  int base, init_tensor, set, get, fill, clear, free, type, context; /* in a buffer */
  int supports_op, get_traits;                                       /* in an extra_buffer_type */
  int work_size, compute;                                            /* in a tensor_traits */
} slot;

/* A C++ object with virtual functions and no fields. */
typedef struct {
  void **functions;
} object;

static inline uintptr_t decline(void) { return 0; } /* for the entries that we don't know */

const char *learn_slots(void); /* returns the name of a layout that could not be learnt, or NULL */
void *backend_with_no_devices(void);

bool find_lists(void);
void add_buffer_type(void *type);     /* first in the backend's own list */
void remove_buffer_type(void);        /* the one that was last added */
bool publish_buffer_type(void *type); /* adds it for programs to see too, unless one has already asked for the list */
void *stock_buffer_type(const tensor *op); /* the one that would take the first source, which is being offered to us */
