// One pass of flat rows through the model. The scheduler chooses its rows; laying it out turns
// them, and their taps, into one table in the back end's memory; launching runs the forward pass
// from that table; and committing moves the lanes on.
//
// Nothing that belongs to a request is a kernel's argument, unless an edit needs a task. So a step
// of whole decoding rows, which has no task, can replay a graph.
#ifndef LT_RUNTIME_STEP_H
#define LT_RUNTIME_STEP_H

#include "runtime/core/state.h"

// Consecutive positions of a lane.
typedef struct {
    lt_lane_state *lane;
    int first_row, row_count;  // of the step: the positions that it does not skip
    int next_store, next_edit; // while the step is laid out
} lt_segment;

typedef struct {
    int segment;
    int position, join, leave;
    int row_index; // among the rows of the stage at hand, or -1
} lt_step_row;

enum { LT_NOWHERE = -1 };

// Locations in the table are byte offsets, or LT_NOWHERE.
typedef struct {
    int rows;
    int stream;           // which of the two has them
    int64_t saves, loads; // row ops' starts: before and after the rows change
    int64_t tokens, positions, kept, key_rows;
    int64_t overflows;   // a flag for each row, where the cache is float16
    int32_t *overflowed; // those flags on the host, once the pass has run
} lt_stage_layout;

typedef struct {
    int64_t ops; // the starts of those that come after the last round of tasks
    int first_task, task_count;
} lt_site_layout;

// When a tap of a site runs. A segment's tasks there are in rounds 0, 1 and so on, and each round's
// row ops run before its tasks.
typedef struct {
    int round;
    int order; // of the row ops of one round
} lt_tap_turn;

// Rows to edit or to save. It stays a task where row ops cannot do it: the edit has no recipe, or
// the save is of a pattern.
typedef struct {
    int segment;
    lt_tap_turn turn;
    int count;
    const int32_t *row_indices; // of its rows
    struct lt_edit_state *edit;
    int64_t begin; // the index of its first row among the edit's
    const lt_store *store;
    lt_tensor chunk;
    int64_t ops; // in the first task of a round: the starts of that round's row ops
} lt_task;

// What a graph depends on.
typedef struct {
    int32_t rows;
    uint8_t points[LT_POINT_COUNT], entries[LT_STAGE_HEAD + 1];
} lt_step_shape;

typedef struct {
    char *bytes;
    int64_t used, capacity;
} lt_bytes_list;

typedef struct lt_step {
    lt_forward_hooks hooks;
    lt_engine *engine;
    lt_context ctx; // has the workspace, or for a step that needs more, a temporary one
    lt_tensor workspace;
    int site_count, stage_count;

    // Of the step at hand, in `arena`.
    lt_arena arena;
    LT_LIST(lt_segment) segments;
    LT_LIST(lt_step_row) rows;
    LT_LIST(lt_task) tasks;
    LT_LIST(lt_task) recipes; // edits of the site at hand that have yet to become row ops
    LT_LIST(lt_tensor) kept;  // retained until it is over
    uint8_t *tapped, *entry_tapped;
    lt_stage_layout *stages;
    lt_site_layout *sites;
    bool replayable, out_of_memory;
    lt_step_shape shape;
    int stage; // that the pass is in

    // The table: what the stages and sites point to, then the row ops, then what those point to.
    lt_bytes_list fixed, ops, extras;
    lt_bytes_list unsorted; // the ops of the site at hand
    int64_t sampling, ops_at;
    lt_tensor table;

    lt_tensor streams[2], sampled;
    int32_t *tokens; // on the host: the tokens sampled, then their log-probabilities
    struct lt_graph_cache *graphs;
    double began;
    uint64_t fence;                     // after its launch
    uint64_t count, row_count, replays; // of all steps so far
} lt_step;

enum { LT_GRAPH_ROWS = 256, LT_GRAPH_ROW_MULTIPLE = 8 };

// scheduler.c

// A step stops taking a job's rows once they would have it hold this much.
int64_t lt_step_bytes(const lt_engine *engine);
// Moves `planned` on in the lanes that are to run. Returns whether anything changed.
bool lt_schedule(lt_engine *engine);

// step.c

lt_code lt_step_open(lt_engine *engine, lt_error *err);
void lt_step_close(lt_step *step);
// Starts the rows that are planned. Returns false if no lane has any.
bool lt_step_launch(lt_step *step);
// Waits for a step that was launched.
void lt_step_commit(lt_step *step);

// workspace.c

lt_code lt_step_open_workspace(lt_step *step, lt_error *err);
// Surveys the step, and finds room for its tensors. If there is none, it leaves the last rows to a
// later step, and fails only a step that cannot be made smaller.
void lt_step_fit(lt_step *step);

// layout.c

// Decides what is tapped, and whether the step can be a graph.
void lt_step_survey(lt_step *step);
// The streams must be there. Fills the table.
void lt_step_lay_out(lt_step *step);
// Has `op` run on the row at `row_index` of the site at hand. Its program and inputs are offsets
// that lt_step_add_extra gave.
void lt_step_add_op(lt_step *step, int row_index, lt_tap_turn turn, lt_row_op op);
const void *lt_step_add_extra(lt_step *step, const void *data, size_t bytes);
// A view of the table in the back end's memory.
lt_tensor lt_step_table(const lt_step *step, int64_t at, lt_dtype dtype, int64_t count);

// hooks.c

// Runs the forward pass, and samples.
void lt_step_forward(lt_step *step);

// attention.c

void lt_attention_store(lt_forward_hooks *hooks, const lt_attention_layer *layer, lt_tensor queries,
                        lt_tensor keys, lt_tensor values);
lt_tensor lt_attention_attend(lt_forward_hooks *hooks, const lt_attention_layer *layer,
                              lt_tensor queries);

// edits.c

// NULL fails the job.
struct lt_edit_state *lt_edit_state_of(lt_lane_state *lane, int index);
// Adds row ops that do what the tasks would. No two are of one edit's state.
void lt_edits_add_ops(lt_step *step, const lt_task *tasks, int count);
// Runs tasks of one round on `value`, whose row 0 is the one at `first_index`.
void lt_tasks_run(lt_step *step, const lt_task *tasks, int count, lt_tensor value, int first_index);
// After the pass, and then after waiting for it: finds the faults in a lane's edits.
void lt_edits_fetch_faults(lt_lane_state *lane);
void lt_edits_check_faults(lt_lane_state *lane);
void lt_edits_close(lt_lane_state *lane);

// overflows.c

// After the pass, and then after waiting for it: fails the lanes whose rows overflowed float16.
void lt_step_fetch_overflows(lt_step *step);
void lt_step_check_overflows(lt_step *step);

// graphs.c

// Runs a replayable step, from a graph if its shape has been seen before.
void lt_step_replay(lt_step *step);
void lt_step_drop_graphs(lt_step *step);

#endif
