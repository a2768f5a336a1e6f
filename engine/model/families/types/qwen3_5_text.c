// Qwen3.5: three gated delta nets, and then a block whose attention has an output gate.
#include "model/families/family.h"

const lt_family lt_family_qwen3_5_text = {
    .defaults =
        {
            LT_QWEN_HYBRID_DEFAULTS,
            .vocab = 248320,
            .hidden = 4096,
            .intermediate = 12288,
            .blocks = 32,
            .kv_heads = 4,
        },
    .configure = lt_read_qwen_hybrid,
};
