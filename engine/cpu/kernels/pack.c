// Filling packed matrices. storage.h has their layout.
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/storage.h"

enum { STAGED_LINES = 64 };

int64_t packed_bytes(lt_backend *backend, lt_dtype dtype, int64_t rows, int64_t columns) {
    (void)backend;
    int64_t panels = rows / PANEL + (rows % PANEL != 0);
    return lt_times(lt_times(panels, columns), line_bytes(dtype));
}

static void store_lines(char *to, lt_dtype dtype, const float *from, int64_t lines) {
    if (dtype != LT_BF16) {
        write_run((run){&(storage){to, dtype}, 0, 1}, from, lines * PANEL);
        return;
    }
    for (int64_t line = 0; line < lines; line++, from += PANEL, to += line_bytes(LT_BF16)) {
        uvec low = (uvec)widen(narrow(load(from), LT_BF16), LT_BF16);
        uvec high = (uvec)widen(narrow(load(from + LANES), LT_BF16), LT_BF16);
        store(to, (vec)(low >> 16 | high));
    }
}

// Writes `rows` rows of one panel, from `top` on. It leaves the panel's other rows alone, since
// another thread may be writing them.
static void pack_piece(const storage *matrix, int64_t top, int64_t column, int64_t rows,
                       const slab *piece) {
    char *lines = packed_line(matrix, top, column);
    if (rows == PANEL && matrix->dtype == LT_F32) {
        read_panel((float *)lines, PANEL, piece);
        return;
    }
    float staged[STAGED_LINES * PANEL];
    read_panel(staged, PANEL, piece);
    if (rows == PANEL) {
        store_lines(lines, matrix->dtype, staged, piece->depth);
        return;
    }
    storage plain = {lines, matrix->dtype}, floats = {(char *)staged, LT_F32};
    for (int64_t row = 0; row < rows; row++)
        move_run((run){&plain, place_in_line(plain.dtype, top + row), PANEL},
                 (run){&floats, row, PANEL}, piece->depth);
}

// `count` columns of the part, from `first` on.
static void pack_columns(const lt_tensor *matrix, const lt_host_matrix *part, int64_t first,
                         int64_t count) {
    storage to = storage_of(matrix), from = {(char *)part->data, part->dtype};
    for (int64_t row = 0, rows; row < part->rows; row += rows) {
        int64_t top = part->to_row + row, room = PANEL - top % PANEL;
        rows = lt_min(room, part->rows - row);
        // Whoever writes the last row also clears the rest of its panel.
        int64_t written = top + rows == matrix->buffer->packed_rows ? room : rows;
        for (int64_t column = first; column < first + count; column += STAGED_LINES) {
            slab piece = {&from,
                          row * part->row_stride + column * part->column_stride,
                          part->row_stride,
                          part->column_stride,
                          rows,
                          lt_min(STAGED_LINES, first + count - column)};
            pack_piece(&to, top, part->to_column + column, written, &piece);
        }
    }
}

lt_code pack(lt_backend *backend, const lt_tensor *matrix, const lt_host_matrix *part,
             lt_error *err) {
    (void)backend, (void)err;
    // Either way, the source is read as a few sequential streams.
    int64_t band = part->column_stride == 1 ? part->columns : STAGED_LINES / 2;
    for (int64_t first = 0; first < part->columns; first += band)
        pack_columns(matrix, part, first, lt_min(band, part->columns - first));
    return LT_OK;
}
