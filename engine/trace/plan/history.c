#include "trace/plan/history.h"

#include "base/util.h"

static int mixing_stage(const lt_block_spec *block) {
    return lt_stage(block->index,
                    block->mixer == LT_MIXER_RECURRENT ? LT_STAGE_KEYS : LT_STAGE_ATTEND);
}

int lt_history_stage(const lt_model *model, int join, int leave) {
    const int last = (int)lt_min(lt_model_facts_of(model)->blocks - 1, leave / LT_BLOCK_STAGES);
    int needed = 0;
    // No block reads a later block's keys, so the search ends at the latest whose keys are needed.
    for (int index = last; index >= 0 && lt_stage(index, LT_STAGE_ATTEND) > needed; index--) {
        const lt_block_spec *block = lt_model_block(model, index);
        if (mixing_stage(block) < join)
            break;
        if (mixing_stage(block) < leave)
            needed = (int)lt_max(needed, lt_stage(block->keys_from, LT_STAGE_ATTEND));
    }
    return needed;
}
