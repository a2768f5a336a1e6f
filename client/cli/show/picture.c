#include "cli/show/picture.h"

#include "base/util.h"
#include "cli/formats/npy.h"
#include "cli/formats/output.h"
#include "cli/formats/safetensors.h"
#include "cli/formats/text.h"
#include "cli/show/json.h"
#include "cli/show/terminal.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_CELLS = 1 << 29 };

// From nothing to most. Blue and orange stay apart under every common colour blindness.
static const lt_rgb POSITIVE[] = {{250, 250, 250}, {168, 205, 232}, {58, 131, 196}, {10, 52, 112}};
static const lt_rgb NEGATIVE[] = {{250, 250, 250}, {250, 196, 146}, {224, 108, 36}, {128, 44, 6}};
static const lt_rgb NOT_A_NUMBER = {150, 150, 150};

const lt_axis *lt_picture_rows(const lt_picture *picture) {
    return &picture->axes[picture->rank - 2];
}

const lt_axis *lt_picture_columns(const lt_picture *picture) {
    return &picture->axes[picture->rank - 1];
}

int lt_picture_panels(const lt_picture *picture) {
    return picture->rank == 2 ? 1 : picture->axes[0].numbers.count * picture->axes[1].numbers.count;
}

int64_t lt_picture_cells(const lt_picture *picture) {
    int64_t cells = 1;
    for (int axis = 0; axis < picture->rank; axis++)
        cells = lt_times(cells, picture->axes[axis].numbers.count);
    return cells;
}

const char *lt_panel_title(const lt_picture *picture, int panel) {
    if (picture->rank == 2)
        return "";
    const lt_axis *outer = &picture->axes[0], *inner = &picture->axes[1];
    return LT_FORMAT("%s %d, %s %d", outer->title,
                     outer->numbers.items[panel / inner->numbers.count], inner->title,
                     inner->numbers.items[panel % inner->numbers.count]);
}

int64_t lt_cell_index(const lt_picture *picture, int panel, int row, int column) {
    const lt_integers *rows = &lt_picture_rows(picture)->numbers;
    const lt_integers *columns = &lt_picture_columns(picture)->numbers;
    if (picture->kind == LT_CELLS_PATTERN && columns->items[column] > rows->items[row])
        return -1;
    return ((int64_t)panel * rows->count + row) * columns->count + column;
}

const char *lt_axis_token(const lt_axis *axis, int index) {
    return axis->tokens ? lt_escaped(axis->tokens[axis->numbers.items[index]], LT_AS_TOKEN) : "";
}

lt_scale lt_picture_scale(const lt_picture *picture) {
    if (picture->kind != LT_CELLS_SIGNED)
        return (lt_scale){0, 1, false};
    double reach = 0;
    for (int64_t i = 0, cells = lt_picture_cells(picture); i < cells; i++)
        if (isfinite(picture->values[i]))
            reach = fmax(reach, fabs(picture->values[i] - picture->centre));
    reach = reach > 0 ? reach : 1;
    return (lt_scale){picture->centre - reach, picture->centre + reach, true};
}

lt_rgb lt_scale_color(lt_scale scale, double value) {
    if (isnan(value))
        return NOT_A_NUMBER;
    double share = fmin(1, fmax(0, (value - scale.low) / (scale.high - scale.low)));
    share = scale.diverging ? 2 * share - 1 : share;
    const lt_rgb *stops = share < 0 ? NEGATIVE : POSITIVE;
    double place = fabs(share) * (LT_COUNT(POSITIVE) - 1);
    int stop = (int)fmin(place, LT_COUNT(POSITIVE) - 2);
    lt_rgb from = stops[stop], to = stops[stop + 1];
    double part = place - stop;
    return (lt_rgb){(int)lround(from.red + part * (to.red - from.red)),
                    (int)lround(from.green + part * (to.green - from.green)),
                    (int)lround(from.blue + part * (to.blue - from.blue))};
}

bool lt_is_dark(lt_rgb color) {
    return 299 * color.red + 587 * color.green + 114 * color.blue < 135000;
}

lt_code lt_picture_allocate(lt_picture *picture, lt_error *err) {
    if (lt_picture_cells(picture) > MOST_CELLS)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "that is %lld cells; choose fewer with --layers, --heads or --positions",
                       (long long)lt_picture_cells(picture));
    picture->values = LT_MAKE(float, lt_picture_cells(picture));
    return LT_OK;
}

static lt_array as_array(const lt_picture *picture, const char *name, layertap_dtype dtype,
                         const void *data) {
    lt_array array = {name, dtype, (size_t)picture->rank, .data = data};
    for (int axis = 0; axis < picture->rank; axis++)
        array.shape[axis] = picture->axes[axis].numbers.count;
    return array;
}

static void put_array(lt_json_out *out, lt_array array) {
    layertap_value value = {.dtype = array.dtype,
                            .rank = array.rank,
                            .shape = array.shape,
                            .data = array.data,
                            .bytes = (size_t)lt_array_bytes(&array)};
    lt_put_data(out, array.name, &value);
}

static lt_array axis_array(const lt_axis *axis, const char *name) {
    return (lt_array){name, LAYERTAP_INT32, 1, {axis->numbers.count}, axis->numbers.items};
}

static void write_json(FILE *file, const lt_picture *picture) {
    lt_json_out out = {file};
    lt_put_open(&out, NULL, '{');
    lt_put_string(&out, "model", picture->model);
    lt_put_string(&out, "fingerprint", picture->fingerprint);
    lt_put_string(&out, "quantity", picture->quantity);
    for (int i = 0; i < picture->facts.count; i++)
        lt_put_float(&out, picture->facts.items[i].name, picture->facts.items[i].value);
    lt_put_open(&out, "axes", '[');
    for (const lt_axis *axis = picture->axes; axis < picture->axes + picture->rank; axis++) {
        lt_put_open(&out, NULL, '{');
        lt_put_string(&out, "name", axis->title);
        put_array(&out, axis_array(axis, "indices"));
        if (axis->tokens) {
            lt_put_open(&out, "tokens", '[');
            for (int i = 0; i < axis->numbers.count; i++)
                lt_put_string(&out, NULL, axis->tokens[axis->numbers.items[i]]);
            lt_put_close(&out, ']');
        }
        lt_put_close(&out, '}');
    }
    lt_put_close(&out, ']');
    put_array(&out, as_array(picture, "values", LAYERTAP_FLOAT32, picture->values));
    if (picture->ids) {
        int columns = lt_picture_columns(picture)->numbers.count;
        put_array(&out, as_array(picture, "ids", LAYERTAP_INT32, picture->ids));
        lt_put_open(&out, "tokens", '[');
        for (int row = 0; row < lt_picture_rows(picture)->numbers.count; row++)
            lt_put_strings(&out, NULL, picture->tokens + (size_t)row * columns, (size_t)columns);
        lt_put_close(&out, ']');
    }
    lt_put_close(&out, '}');
}

// A spreadsheet would run a field that starts like a formula, unless an apostrophe comes first.
static void write_csv_text(FILE *file, const char *escaped) {
    char first = escaped[strspn(escaped, " ")];
    fputs(first && strchr("=+-@'", first) ? "\"'" : "\"", file);
    for (; *escaped; escaped++)
        fprintf(file, *escaped == '"' ? "\"%c" : "%c", *escaped);
    fputs("\",", file);
}

static void write_csv(FILE *file, const lt_picture *picture) {
    const char **tokens[4] = {0};
    for (int a = 0; a < picture->rank; a++) {
        const lt_axis *axis = &picture->axes[a];
        fprintf(file, "%s,", axis->title);
        if (!axis->tokens)
            continue;
        fprintf(file, "%s_token,", axis->title);
        tokens[a] = LT_MAKE(const char *, axis->numbers.count);
        for (int i = 0; i < axis->numbers.count; i++)
            tokens[a][i] = lt_escaped(axis->tokens[axis->numbers.items[i]], LT_AS_LINE);
    }
    fputs(picture->ids ? "id,token,value\n" : "value\n", file);
    for (int64_t cell = 0, cells = lt_picture_cells(picture); cell < cells; cell++) {
        int64_t stride = cells;
        for (int a = 0; a < picture->rank; a++) {
            const lt_integers *numbers = &picture->axes[a].numbers;
            stride /= numbers->count;
            int64_t index = cell / stride % numbers->count;
            fprintf(file, "%d,", numbers->items[index]);
            if (tokens[a])
                write_csv_text(file, tokens[a][index]);
        }
        if (picture->ids) {
            fprintf(file, "%d,", picture->ids[cell]);
            write_csv_text(file, lt_escaped(picture->tokens[cell], LT_AS_LINE));
        }
        fprintf(file, "%.9g\n", picture->values[cell]);
    }
}

static lt_code write_tensors(FILE *file, const lt_picture *picture, lt_error *err) {
    lt_arrays arrays = {0};
    *LT_APPEND(&arrays) = as_array(picture, "values", LAYERTAP_FLOAT32, picture->values);
    if (picture->ids)
        *LT_APPEND(&arrays) = as_array(picture, "ids", LAYERTAP_INT32, picture->ids);
    for (const lt_axis *axis = picture->axes; axis < picture->axes + picture->rank; axis++)
        *LT_APPEND(&arrays) = axis_array(axis, axis->title);
    // clang-format off
    const char *metadata[] = {
        "layertap_format", "picture/1",
        "model", picture->model,
        "fingerprint", picture->fingerprint,
        "quantity", picture->quantity,
        NULL};
    // clang-format on
    return lt_safetensors_write(file, arrays.items, arrays.count, metadata, err);
}

static lt_code write_as(const char *path, FILE *file, const lt_picture *picture, lt_error *err) {
    lt_array values = as_array(picture, "values", LAYERTAP_FLOAT32, picture->values);
    if (lt_has_extension(path, ".json"))
        write_json(file, picture);
    else if (lt_has_extension(path, ".csv"))
        write_csv(file, picture);
    else if (lt_has_extension(path, ".npy"))
        lt_npy_write(file, &values);
    else if (lt_has_extension(path, ".safetensors"))
        return write_tensors(file, picture, err);
    else
        return lt_draw_svg(file, picture, lt_has_extension(path, ".html"), err);
    return LT_OK;
}

lt_code lt_picture_show(const lt_picture *picture, const lt_args *args, lt_error *err) {
    const char *path = lt_flag_text(args, LT_FLAG_OUT, NULL);
    if (path) {
        lt_output output;
        LT_TRY(lt_output_open(path, &output, err));
        LT_TRY(lt_output_close(&output, write_as(path, output.file, picture, err), err));
    }
    if (lt_given(args, LT_FLAG_JSON))
        write_json(stdout, picture);
    else if (path)
        printf("wrote %s%s%s\n", LT_BOLD, lt_escaped(path, LT_AS_LINE), LT_PLAIN);
    else
        lt_draw_terminal(picture);
    return LT_OK;
}
