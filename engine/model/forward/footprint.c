#include "model/forward/footprint.h"

#include "base/util.h"
#include "model/forward/forward.h"
#include "model/parameters.h"

#include <assert.h>

int lt_block_projections(const lt_model *model, int block,
                         lt_projection found[LT_BLOCK_PROJECTIONS]) {
    const lt_block_spec *spec = lt_model_block(model, block);
    const bool recurs = spec->mixer == LT_MIXER_RECURRENT;
    const lt_module modules[LT_BLOCK_PROJECTIONS] = {
        !recurs                      ? LT_QKV_PROJ
        : spec->recurrent.delta_rule ? LT_IN_PROJ_QKVZ
                                     : LT_IN_PROJ,
        recurs ? LT_OUT_PROJ : LT_O_PROJ, spec->model->ungated ? LT_UP_PROJ : LT_GATE_UP_PROJ,
        LT_DOWN_PROJ};
    int count = 0;
    for (int i = 0; i < LT_BLOCK_PROJECTIONS; i++) {
        const lt_module_facts its = lt_module_facts_of(spec, modules[i]);
        if (lt_has_module(spec, modules[i]))
            found[count++] = (lt_projection){its.output, (int32_t)lt_axis_size(spec, its.out)};
    }
    return count;
}

// A pass over one row with no back end, whose hooks make what real ones may, and compute nothing.
typedef struct {
    lt_forward_hooks hooks;
    const lt_model *model;
} dry_pass;

static bool enter(lt_forward_hooks *hooks, int stage, lt_tensor *beside) {
    (void)stage;
    if (beside)
        *beside = lt_clone(hooks->ctx, *beside, LT_F32);
    return true;
}

static void tap(lt_forward_hooks *hooks, int site, lt_tensor value) {
    (void)hooks, (void)site, (void)value;
}

static void store(lt_forward_hooks *hooks, const lt_attention_layer *layer, lt_tensor queries,
                  lt_tensor keys, lt_tensor values) {
    (void)hooks, (void)layer, (void)queries, (void)keys, (void)values;
}

static lt_tensor attend(lt_forward_hooks *hooks, const lt_attention_layer *layer,
                        lt_tensor queries) {
    const lt_block_spec *block = lt_model_block(((dry_pass *)hooks)->model, layer->block);
    return lt_empty(hooks->ctx, LT_F32, LT_SHAPE(queries.shape[0], block->heads, block->value_dim));
}

static lt_tensor convolve(lt_forward_hooks *hooks, const lt_recurrent_layer *layer, lt_tensor x,
                          lt_tensor weight, lt_tensor bias) {
    const lt_recurring at = {.rows = hooks->positions, .form = layer->form};
    return lt_convolve(hooks->ctx, &at, x, weight, bias);
}

static void scan(lt_forward_hooks *hooks, const lt_recurrent_layer *layer,
                 const lt_scan_inputs *inputs, lt_tensor out) {
    (void)hooks, (void)layer, (void)inputs, (void)out;
}

// Each edit may take a copy, and each tap a tensor that is otherwise fused away.
static void edit_everything(uint8_t *tapped, int blocks) {
    for (int block = 0; block < blocks; block++)
        for (lt_point point = 0; point != LT_POINT_COUNT; point++)
            if (lt_point_section(point) == LT_IN_BLOCKS && !lt_point_is_head_input(point) &&
                point != LT_AT_HEAD_CONTRIBUTIONS)
                tapped[lt_site(block, point)] = LT_TAP_EDITS;
}

int64_t lt_forward_row_bytes(const lt_model *model) {
    const lt_model_facts *facts = &model->facts;
    uint8_t tapped[LT_MAX_BLOCKS * LT_BLOCK_POINTS + LT_POINT_COUNT] = {0};
    edit_everything(tapped, facts->blocks);
    lt_context ctx = {0};
    dry_pass pass = {.hooks = {.ctx = &ctx,
                               .tapped = tapped,
                               .tokens = lt_view(NULL, LT_I32, LT_SHAPE(1)),
                               .positions = lt_view(NULL, LT_I32, LT_SHAPE(1)),
                               .stream = lt_view(NULL, LT_F32, LT_SHAPE(1, facts->stream_width)),
                               .enter = enter,
                               .tap = tap,
                               .store = store,
                               .attend = attend,
                               .convolve = convolve,
                               .scan = scan},
                     .model = model};
    int64_t neurons = 0;
    for (int block = 0; block < facts->blocks; block++) {
        lt_forward_part(model, &pass.hooks, block);
        const lt_mlp_spec *mlp = &lt_model_block(model, block)->mlp;
        neurons = lt_max(neurons, lt_max(mlp->width, mlp->shared_width));
    }
    assert(!lt_failed(&ctx));
    // Two tensors are made only where taps are fewer: the neurons in 16 bits, and the output of a
    // norm that also adds.
    enum { LINE = 64 };
    return ctx.workspace_peak + lt_round_up(2 * neurons, LINE) +
           lt_round_up(4LL * facts->hidden, LINE);
}
