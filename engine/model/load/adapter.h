// A PEFT adapter in a checkpoint's folder, which transformers applies too. Its whole tensors take
// the place of the checkpoint's, and its low-rank ones are merged as those are read.
#ifndef LT_MODEL_LOAD_ADAPTER_H
#define LT_MODEL_LOAD_ADAPTER_H

#include "model/load/sources.h"

// Changes the checkpoint's sources, before any is loaded. It does nothing without an adapter.
lt_code lt_apply_adapter(const lt_finder *base);

#endif
