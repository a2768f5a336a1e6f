#include "model/load/sources.h"

#include "base/util.h"

#include <stdio.h>
#include <stdlib.h>

enum { NAME_BYTES = 192 };

// Under whichever prefix the checkpoint was saved with: by the whole model, by its base, or by a
// multimodal one of any age.
static lt_source *find_path(const lt_finder *f, const char *path, const char *parameter) {
    const char *const prefixes[] = {f->names->base, "", "language_model.model", "language_model",
                                    "model"};
    lt_source *found = NULL;
    for (int i = 0; !found && i < LT_COUNT(prefixes); i++) {
        char name[NAME_BYTES];
        snprintf(name, sizeof name, "%s%s%s%s%s", prefixes[i], *prefixes[i] ? "." : "", path,
                 *parameter ? "." : "", parameter);
        found = lt_checkpoint_find(f->checkpoint, name);
    }
    return found;
}

// Of one of a mixture's modules, as checkpoints have it.
static lt_module_path stored_mixture_path(const lt_finder *f, int block, lt_module module) {
    lt_module_path path = lt_native_path(f->names, block, module);
    if (f->names->stored_mlp)
        snprintf(path.text, sizeof path.text, "%s.%d.%s%s", f->names->modules[LT_BLOCK], block,
                 f->names->stored_mlp, strchr(f->names->modules[module], '.'));
    return path;
}

lt_source *lt_find_source(const lt_finder *f, int block, lt_module module, const char *parameter) {
    lt_source *found = find_path(f, lt_native_path(f->names, block, module).text, parameter);
    if (!found && (lt_is_within(module, LT_ROUTER) || lt_is_within(module, LT_EXPERTS)))
        found = find_path(f, stored_mixture_path(f, block, module).text, parameter);
    if (!found && module == LT_LM_HEAD && f->names->stored_head)
        found = find_path(f, f->names->stored_head, parameter);
    // Of two tied tensors, some writers keep only the head.
    if (!found && module == LT_EMBED_TOKENS && f->architecture->tied)
        found = lt_find_source(f, block, LT_LM_HEAD, parameter);
    return found;
}

static lt_code fail_missing(const lt_finder *f, int block, lt_module module,
                            const char *parameter) {
    const lt_module_path path = module == LT_ROUTER || module == LT_EXPERTS
                                    ? stored_mixture_path(f, block, module)
                                    : lt_native_path(f->names, block, module);
    return lt_fail(f->err, LT_INVALID_ARGUMENT,
                   "%s has no tensor '%s.%s%s%s', which its config.json calls for; check that the "
                   "two are of the same model",
                   f->checkpoint->folder, f->names->base, path.text, *parameter ? "." : "",
                   parameter);
}

bool lt_is_stored_transposed(const lt_finder *f, lt_module module) {
    return f->names->conv1d && lt_in_block(module);
}

lt_tensor lt_stored_shape(const lt_finder *f, int block, lt_module module, bool bias) {
    const lt_block_spec spec = lt_describe_block(f->architecture, block);
    const lt_module_facts facts = lt_module_facts_of(&spec, module);
    const int64_t in = lt_axis_size(&spec, facts.in), out = lt_axis_size(&spec, facts.out);
    if (bias || facts.kind == LT_NORM || facts.in == LT_NO_AXIS)
        return lt_view(NULL, LT_F32, LT_SHAPE(out));
    if (facts.kind == LT_DEPTHWISE)
        return lt_view(NULL, LT_F32, LT_SHAPE(out, 1, lt_axis_size(&spec, LT_AXIS_KERNEL)));
    if (facts.kind == LT_STACK) // as one matrix
        return lt_view(NULL, LT_F32, LT_SHAPE(f->architecture->experts * out, in));
    if (facts.kind == LT_EMBEDDING || facts.kind == LT_PARAMETER ||
        lt_is_stored_transposed(f, module))
        return lt_view(NULL, LT_F32, LT_SHAPE(in, out));
    return lt_view(NULL, LT_F32, LT_SHAPE(out, in));
}

static lt_code check_source(const lt_finder *f, const lt_source *source,
                            const lt_tensor *expected) {
    const lt_stored_tensor *stored = source->stored;
    if (source->format == LT_UNSCALED && !lt_holds_floats(source))
        return lt_fail(f->err, LT_UNIMPLEMENTED,
                       "%s: tensor '%s' is %s; use a checkpoint in F32, F16 or BF16",
                       source->file->path, stored->name, stored->type);
    lt_tensor actual = {.rank = (int)lt_min(stored->rank, LT_MAX_RANK)};
    memcpy(actual.shape, stored->shape, sizeof actual.shape);
    if (!lt_same_shape(&actual, expected))
        return lt_fail(f->err, LT_INVALID_ARGUMENT,
                       "%s: tensor '%s' has the shape %s, but config.json calls for %s; check "
                       "that the two are of the same model",
                       source->file->path, stored->name, lt_shape_text(&actual).text,
                       lt_shape_text(expected).text);
    return LT_OK;
}

static lt_code make_room(const lt_finder *f, int count, lt_sources *found) {
    *found = (lt_sources){LT_NEW(&f->checkpoint->arena, lt_source *, count), count};
    return found->parts ? LT_OK : lt_fail_memory(f->err);
}

// Gives a tensor of all the experts' matrices two axes, by laying the matrices one below another.
static lt_code find_stacked(const lt_finder *f, int block, lt_module module, lt_source *stacked,
                            lt_sources *found) {
    const bool transposed = f->names->transposed_experts && stacked->format == LT_UNSCALED;
    lt_tensor expected = lt_split_axis(lt_stored_shape(f, block, module, false), 0,
                                       lt_stored_shape(f, block, module, true).shape[0]);
    if (transposed)
        expected = lt_transpose(expected, 1, 2);
    LT_TRY(check_source(f, stacked, &expected));
    stacked->used = true;
    lt_arena *arena = &f->checkpoint->arena;
    lt_stored_tensor *flat = lt_arena_copy(arena, stacked->stored, sizeof *flat);
    LT_TRY(make_room(f, 1, found));
    if (!flat)
        return lt_fail_memory(f->err);
    flat->rank = 2;
    flat->shape[0] *= flat->shape[1];
    flat->shape[1] = flat->shape[2];
    found->transposed = transposed ? f->architecture->experts : 0;
    stacked->stored = flat;
    found->parts[0] = stacked;
    return LT_OK;
}

static lt_code find_experts(const lt_finder *f, int block, lt_module module, lt_sources *found) {
    lt_source *stacked = lt_find_source(f, block, module, "");
    if (stacked)
        return find_stacked(f, block, module, stacked, found);
    const int each = module == LT_EXPERTS_GATE_UP ? 2 : 1;
    const char *const *names = f->names->expert_projections + (module == LT_EXPERTS_DOWN ? 2 : 0);
    LT_TRY(make_room(f, each * f->architecture->experts, found));
    lt_tensor expected = lt_stored_shape(f, block, module, false);
    expected.shape[0] /= found->count;
    for (int i = 0; i < found->count; i++) {
        char parameter[64];
        snprintf(parameter, sizeof parameter, "%d.%s.weight", i / each, names[i % each]);
        lt_source *source = found->parts[i] = lt_find_source(f, block, LT_EXPERTS, parameter);
        if (!source)
            return fail_missing(f, block, LT_EXPERTS, parameter);
        LT_TRY(check_source(f, source, &expected));
        source->used = true;
    }
    return LT_OK;
}

lt_code lt_find_sources(const lt_finder *f, int block, lt_module module, bool bias,
                        lt_sources *found) {
    const lt_block_spec spec = lt_describe_block(f->architecture, block);
    const lt_module_facts facts = lt_module_facts_of(&spec, module);
    if (facts.kind == LT_STACK)
        return find_experts(f, block, module, found);
    const char *parameter = facts.kind == LT_PARAMETER ? "" : bias ? "bias" : "weight";
    const bool in_parts = !f->names->modules[module];
    LT_TRY(make_room(f, in_parts ? facts.part_count : 1, found));
    found->transposed = lt_is_stored_transposed(f, module);
    for (int i = 0; i < found->count; i++) {
        const lt_module part = in_parts ? facts.parts[i] : module;
        lt_source *source = found->parts[i] = lt_find_source(f, block, part, parameter);
        if (!source)
            return fail_missing(f, block, part, parameter);
        const lt_tensor expected = lt_stored_shape(f, block, part, bias);
        LT_TRY(check_source(f, source, &expected));
        source->used = true;
    }
    return LT_OK;
}

static bool ends_with(const char *text, const char *suffix) {
    const size_t length = strlen(text), suffix_length = strlen(suffix);
    return length >= suffix_length && strcmp(text + length - suffix_length, suffix) == 0;
}

// Whether the name is inside one of the model's blocks, whose names start as `first_block` does.
static bool is_in_a_block(const lt_finder *f, const char *name, const char *first_block) {
    const size_t prefix = (size_t)(strstr(first_block, ".0.") + 1 - first_block);
    return strncmp(name, first_block, prefix) == 0 &&
           strtol(name + prefix, NULL, 10) < f->architecture->blocks;
}

static bool is_bias_of_used_weight(const lt_finder *f, const char *name) {
    if (!ends_with(name, ".bias"))
        return false;
    char weight_name[NAME_BYTES];
    snprintf(weight_name, sizeof weight_name, "%.*s.weight", (int)strlen(name) - 5, name);
    const lt_source *weight = lt_checkpoint_find(f->checkpoint, weight_name);
    return weight && weight->used;
}

// The stored name of some tensor of the first block.
static const char *name_in_first_block(const lt_finder *f) {
    LT_EACH_MODULE(module) {
        const lt_source *source = lt_in_block(module) && f->names->modules[module]
                                      ? lt_find_source(f, 0, module, "weight")
                                      : NULL;
        if (source)
            return source->stored->name;
    }
    return ".0.";
}

// Gemma 4 was published with projections for the keys and values of blocks that borrow theirs.
static void pass_over_unused_keys(const lt_finder *f) {
    static const lt_module unused[] = {LT_K_PROJ, LT_V_PROJ, LT_K_NORM};
    const lt_architecture *model = f->architecture;
    for (int block = model->blocks - model->borrowers; block < model->blocks; block++) {
        for (int i = 0; i < LT_COUNT(unused); i++) {
            lt_source *source = lt_find_source(f, block, unused[i], "weight");
            if (source)
                source->used = true;
        }
    }
}

// Buffers, other heads and other towers are ignored. But a parameter left over in the part that we
// run means that the checkpoint is of some other model than its config describes.
lt_code lt_check_leftovers(const lt_finder *f) {
    pass_over_unused_keys(f);
    const char *first_block = name_in_first_block(f);
    for (int i = 0; i < f->checkpoint->source_count; i++) {
        const lt_source *source = &f->checkpoint->sources[i];
        const char *name = source->stored->name;
        if (!source->used && (is_bias_of_used_weight(f, name) ||
                              (ends_with(name, ".weight") && is_in_a_block(f, name, first_block))))
            return lt_fail(f->err, LT_INVALID_ARGUMENT,
                           "%s: tensor '%s' has no place in the %s model that config.json "
                           "describes; check that the two are of the same model",
                           source->file->path, name, f->model_type);
    }
    return LT_OK;
}
