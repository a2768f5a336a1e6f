#include "trace/compile/compiler.h"

lt_code lt_parse_once(lt_compiler *compiler, const char *source, const lt_script **script) {
    *script = lt_map_get(&compiler->scripts, source, strlen(source));
    if (*script)
        return LT_OK;
    LT_TRY(lt_parse(source, compiler->plan->setting.limits, &compiler->scratch, script,
                    compiler->err));
    void **slot = lt_map_slot(&compiler->scripts, &compiler->scratch, source, strlen(source));
    if (!slot)
        return lt_fail_memory(compiler->err);
    *slot = (void *)*script;
    return LT_OK;
}

lt_code lt_count_text(lt_compiler *compiler, int64_t bytes) {
    compiler->text_bytes += bytes;
    if (compiler->text_bytes <= compiler->plan->setting.limits->max_plan_memory)
        return LT_OK;
    compiler->scratch.over_limit = true;
    return lt_fail_memory(compiler->err);
}
