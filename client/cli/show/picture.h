// Heat maps: drawn in the terminal, as SVG or HTML, or written as numbers.
#ifndef LT_CLI_SHOW_PICTURE_H
#define LT_CLI_SHOW_PICTURE_H

#include "cli/flags.h"

#include <stdio.h>

typedef struct {
    const char *title;         // "block"
    lt_integers numbers;       // of the blocks, heads or positions shown
    const char *const *tokens; // by number, on an axis of positions; otherwise NULL
} lt_axis;

typedef enum {
    LT_CELLS_TOKENS,  // a token and its probability
    LT_CELLS_SIGNED,  // a number on either side of the picture's centre
    LT_CELLS_PATTERN, // a probability, where the column is not past the row
} lt_cell_kind;

typedef struct {
    const char *name;
    double value;
} lt_fact;

// All text is as the model or the user wrote it: whatever draws it escapes it.
typedef struct {
    const char *title, *model, *fingerprint;
    const char *quantity; // what the values are
    lt_strings notes;     // lines under the title
    LT_LIST(lt_fact) facts;
    lt_cell_kind kind;
    double centre;
    // The last two axes are a panel's rows and columns. With four, there is a panel for each pair
    // of the first two.
    int rank;
    lt_axis axes[4];
    float *values;
    const int32_t *ids; // for each value, where the cells are tokens
    const char *const *tokens;
} lt_picture;

#define LT_PICTURE_EXTENSIONS ".svg .html .json .csv .npy .safetensors"

#define LT_PICTURE_HELP                                                                          \
    "--out writes a picture (.svg, or .html with values on hover) or the numbers (.json, .csv, " \
    ".npy, .safetensors)."

// Gives the picture zeroed values, once it has its axes.
lt_code lt_picture_allocate(lt_picture *picture, lt_error *err);
// Writes to --out, and prints JSON or else draws in the terminal.
lt_code lt_picture_show(const lt_picture *picture, const lt_args *args, lt_error *err);

// ---- For the forms in which a picture is drawn ----

typedef struct {
    int red, green, blue;
} lt_rgb;

typedef struct {
    double low, high;
    bool diverging;
} lt_scale;

const lt_axis *lt_picture_rows(const lt_picture *picture);
const lt_axis *lt_picture_columns(const lt_picture *picture);
int lt_picture_panels(const lt_picture *picture);
int64_t lt_picture_cells(const lt_picture *picture);
// "block 5, head 1"; empty where there is only the one.
const char *lt_panel_title(const lt_picture *picture, int panel);
// The index of the cell's value, or -1 where a pattern has none.
int64_t lt_cell_index(const lt_picture *picture, int panel, int row, int column);
// The token at an axis's index, escaped; empty if it has none.
const char *lt_axis_token(const lt_axis *axis, int index);

lt_scale lt_picture_scale(const lt_picture *picture);
lt_rgb lt_scale_color(lt_scale scale, double value);
bool lt_is_dark(lt_rgb color);

void lt_draw_terminal(const lt_picture *picture);
lt_code lt_draw_svg(FILE *file, const lt_picture *picture, bool as_page, lt_error *err);

#endif
