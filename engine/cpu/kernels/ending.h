// The epilogue of most products: add some tensors, apply a function, and store. Each tile goes
// through it as soon as its sums are complete, so its cache misses hide behind the next tile's
// arithmetic. It has the operations of run_program, and so the same bits.
#ifndef LT_CPU_KERNELS_ENDING_H
#define LT_CPU_KERNELS_ENDING_H

#include "cpu/kernels/program.h"
#include "cpu/kernels/storage.h"

enum { MOST_ADDENDS = 3 };

// Rows of adjacent floats.
typedef struct {
    float *data;
    int64_t stride;
} float_rows;

typedef struct {
    float_rows out, addends[MOST_ADDENDS];
    int addend_count;
    lt_function function; // of one argument
} ending;

// Where a tile is in the ending's tensors. It has up to TILE_ROWS rows and PANEL columns.
typedef struct {
    int64_t row, column, rows, columns;
} tile_place;

// Asks for the memory that end_tile will touch.
void prepare_ending(const ending *how, const tile_place *at) PER_SET(prepare_ending);
void end_tile(const ending *how, const tile_place *at, float_rows sums) PER_SET(end_tile);

#endif
