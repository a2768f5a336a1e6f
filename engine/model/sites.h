// Where a forward pass can be tapped, and where rows can join and leave it.
//
// A site is a point of one block, or a point outside the blocks. Sites are numbered in forward
// order, and so are stages, the stretches of the pass that a row takes whole or not at all. To ask
// which of two places comes first, compare their sites or stages. To ask what a point is, use the
// functions below.
#ifndef LT_MODEL_SITES_H
#define LT_MODEL_SITES_H

#include <stdbool.h>

typedef enum {
#define LT_POINT(name, ...) LT_AT_##name,
#include "model/points.h"
#undef LT_POINT
    LT_POINT_COUNT,
} lt_point;

typedef enum {
    LT_STAGE_EMBED,
    LT_STAGE_KEYS, // up to the write into the cache
    LT_STAGE_ATTEND,
    LT_STAGE_MLP,
    LT_STAGE_EXIT, // computes nothing: an edit of a block's output need not run the block
    LT_STAGE_FINAL_NORM,
    LT_STAGE_HEAD,
} lt_stage_kind;

enum {
    LT_BLOCK_POINTS = LT_AT_FINAL_NORM_INPUT - LT_AT_LAYER_INPUT,
    LT_BLOCK_STAGES = LT_STAGE_FINAL_NORM - LT_STAGE_KEYS,
};

// For a point or a stage before the blocks, `block` is 0; after them, it is the last block.
static inline int lt_site(int block, lt_point point) {
    return block * LT_BLOCK_POINTS + (int)point;
}

static inline int lt_stage(int block, lt_stage_kind kind) {
    return block * LT_BLOCK_STAGES + (int)kind;
}

// The inverses of those two, in a model of so many blocks.
static inline int lt_site_block(int site, int blocks) {
    const int block = site < LT_AT_LAYER_INPUT ? 0 : (site - LT_AT_LAYER_INPUT) / LT_BLOCK_POINTS;
    return block < blocks ? block : blocks - 1;
}

static inline lt_point lt_site_point(int site, int blocks) {
    return (lt_point)(site - LT_BLOCK_POINTS * lt_site_block(site, blocks));
}

static inline int lt_stage_block(int stage, int blocks) {
    const int block = stage < LT_STAGE_KEYS ? 0 : (stage - LT_STAGE_KEYS) / LT_BLOCK_STAGES;
    return block < blocks ? block : blocks - 1;
}

static inline lt_stage_kind lt_stage_kind_of(int stage, int blocks) {
    return (lt_stage_kind)(stage - LT_BLOCK_STAGES * lt_stage_block(stage, blocks));
}

typedef struct {
    lt_stage_kind stage;
    lt_point joined; // of a fused projection's output or a part's; otherwise 0
    bool fused, head_input, common_input, pattern, state, opens_stage, plain;
} lt_point_facts;

extern const lt_point_facts lt_points[LT_POINT_COUNT];

static inline lt_stage_kind lt_point_stage(lt_point point) {
    return lt_points[point].stage;
}

typedef enum { LT_IN_BLOCKS, LT_BEFORE_BLOCKS, LT_AFTER_BLOCKS } lt_section;

static inline lt_section lt_point_section(lt_point point) {
    const lt_stage_kind stage = lt_point_stage(point);
    return stage == LT_STAGE_EMBED       ? LT_BEFORE_BLOCKS
           : stage < LT_STAGE_FINAL_NORM ? LT_IN_BLOCKS
                                         : LT_AFTER_BLOCKS;
}

// For a fused projection's output or a part's, the point after all of them. Any other is its own.
static inline lt_point lt_point_joined(lt_point point) {
    return lt_points[point].joined ? lt_points[point].joined : point;
}

static inline bool lt_point_is_fused(lt_point point) {
    return lt_points[point].fused;
}

// Whether each head has its own copy of the block's input there.
static inline bool lt_point_is_head_input(lt_point point) {
    return lt_points[point].head_input;
}

// Whether all heads share the value there. Editing one head's own input bypasses such a point.
static inline bool lt_point_is_common_input(lt_point point) {
    return lt_points[point].common_input;
}

// Whether the value there has an axis of keys.
static inline bool lt_point_is_pattern(lt_point point) {
    return lt_points[point].pattern;
}

// Whether the value there is a recurrent mixer's matrices. An edit of them reaches later positions
// in a way that the scan's records do not hold.
static inline bool lt_point_is_state(lt_point point) {
    return lt_points[point].state;
}

// Whether the value there is the residual stream as its stage finds it.
static inline bool lt_point_opens_stage(lt_point point) {
    return lt_points[point].opens_stage;
}

// Whether a tap there leaves the arithmetic of gradients as it is.
static inline bool lt_point_is_plain(lt_point point) {
    return lt_points[point].plain;
}

#endif
