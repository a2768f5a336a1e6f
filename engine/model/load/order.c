#include "model/load/order.h"

bool lt_is_reordered(const lt_block_spec *block, lt_module module) {
    if (module == LT_IN_PROJ_QKVZ || module == LT_IN_PROJ_BA)
        return block->model->stored_by_key_head;
    return module == LT_QKV_PROJ && block->model->interleaved_qkv;
}

// Each key head has its own rows of every part side by side, `widths` of them.
static int64_t ungroup(const lt_block_spec *block, const int64_t *widths, int parts, int64_t row) {
    int64_t group = 0, first = 0;
    for (int i = 0; i < parts; i++)
        group += widths[i];
    int64_t within = row % group;
    int part = 0;
    for (; part + 1 < parts && within >= widths[part]; part++) {
        within -= widths[part];
        first += widths[part] * block->kv_heads;
    }
    return first + row / group * widths[part] + within;
}

int64_t lt_engine_row(const lt_block_spec *block, lt_module module, int64_t stored_row) {
    if (!lt_is_reordered(block, module))
        return stored_row;
    if (module == LT_QKV_PROJ)
        return lt_deinterleave(block, stored_row);
    const int64_t heads = block->heads / block->kv_heads, values = heads * block->value_dim;
    if (module == LT_IN_PROJ_BA)
        return ungroup(block, (int64_t[]){heads, heads}, 2, stored_row);
    return ungroup(block, (int64_t[]){block->key_dim, block->key_dim, values, values}, 4,
                   stored_row);
}
