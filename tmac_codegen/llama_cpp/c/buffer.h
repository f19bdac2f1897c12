#pragma once
#include "host.h"
#include "weights.h"

void *make_buffer_type(object *hooks);
bool is_ours(const tensor *t);                  /* whether it, or the tensor that it views, is in our buffer */
const weights *packed_weights(const tensor *t); /* likewise, and packed, or else NULL */
