// Reading the panels of a scaled matrix, which ops/scaled_layout.h describes. Each element is
// widened to code * scale before it is used, so a product has the bits that it would have with
// those floats stored.
#ifndef LT_CPU_KERNELS_SCALED_H
#define LT_CPU_KERNELS_SCALED_H

#include "cpu/kernels/tile.h"

enum {
    // Above this many rows, it is cheaper to widen a panel's lines once for all the tiles that read
    // them.
    SCALED_TILE_ROWS = 6,
    // Up to this many rows, a tile needs two panels to keep the processor busy, and has registers
    // for them.
    WIDE_SCALED_ROWS = 2,
};

// Some lines of a panel. Those that will be read next are prefetched meanwhile.
typedef struct {
    const lt_scaled_layout *layout;
    const uint8_t *panel;
    int64_t column, depth;
    int64_t panels_to_next, next_column;
} scaled_lines;

static inline const uint8_t *scaled_panel(const storage *matrix, int64_t row) {
    return (const uint8_t *)matrix->data + row / PANEL * matrix->scaled->panel_bytes;
}

// Widens the lines, and writes them as those of a float32 panel.
void widen_scaled(float *to, const scaled_lines *lines) PER_SET(widen_scaled);

// A tile, as in tile.h. A wide tile also reads the panel after the one that `b` names.
typedef struct {
    const float *a;
    scaled_lines b;
    float *c;
    int64_t c_stride;
    bool adds;
} scaled_tile;

// How many panels a tile of this height can take of b, or 0 if they must be widened first.
static inline int scaled_tile_panels(int64_t height, const slab *b) {
    const bool cuts_groups = b->in->scaled->element == LT_E2M1 &&
                             (b->offset % b->in->packed_columns | b->depth) % LT_GROUPED_LINES != 0;
    if (height > SCALED_TILE_ROWS || cuts_groups)
        return 0;
    return height <= WIDE_SCALED_ROWS ? 2 : 1;
}

void multiply_scaled_tile(const scaled_tile *work, int64_t height, bool wide)
    PER_SET(multiply_scaled_tile);

// read_run and read_panel, for a scaled matrix. The second is false for a slab that does not run
// down the matrix's columns, as in a backward pass.
void read_scaled_run(float *to, run from, int64_t count) PER_SET(read_scaled_run);
bool read_scaled_panel(float *to, const slab *from) PER_SET(read_scaled_panel);

#endif
