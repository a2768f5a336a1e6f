#include "trace/expr/pick.h"

#include "base/util.h"

static int64_t clip_bound(int64_t bound, int64_t end, int64_t lowest, int64_t highest) {
    return lt_max(lowest, lt_min(highest, bound < 0 ? bound + end : bound));
}

lt_pick lt_pick_slice(lt_bounds bounds, int64_t size, int64_t end) {
    bool rises = bounds.step > 0;
    int64_t lowest = rises ? 0 : -1, highest = rises ? size : size - 1;
    int64_t start = rises ? lowest : highest, stop = rises ? highest : lowest;
    if (bounds.has_start)
        start = clip_bound(bounds.start, end, lowest, highest);
    if (bounds.has_stop)
        stop = clip_bound(bounds.stop, end, lowest, highest);
    int64_t span = lt_max(0, rises ? stop - start : start - stop);
    int64_t count = lt_div_up(span, rises ? bounds.step : -bounds.step);
    return (lt_pick){
        .start = count ? start : 0, .step = count > 1 ? bounds.step : 1, .count = count};
}

lt_pick lt_pick_list(const int32_t *list, int64_t count) {
    int64_t step = count > 1 ? list[1] - list[0] : 1;
    for (int64_t i = 1; i < count; i++)
        if (step == 0 || list[i] - list[i - 1] != step)
            return (lt_pick){.count = count, .list = list};
    return (lt_pick){.start = count ? list[0] : 0, .step = step, .count = count};
}

bool lt_pick_rises(const lt_pick *pick) {
    for (int64_t i = 1; pick->list && i < pick->count; i++)
        if (pick->list[i] <= pick->list[i - 1])
            return false;
    return pick->list || pick->step > 0;
}

bool lt_pick_equal(const lt_pick *a, const lt_pick *b) {
    int64_t telling = a->list || b->list ? a->count : lt_min(a->count, 2);
    for (int64_t i = 0; a->count == b->count && i < telling; i++)
        if (lt_pick_at(a, i) != lt_pick_at(b, i))
            return false;
    return a->count == b->count;
}

int64_t lt_pick_below(const lt_pick *pick, int64_t index) {
    if (!pick->list)
        return lt_min(pick->count, lt_div_up(lt_max(0, index - pick->start), pick->step));
    int64_t low = 0, high = pick->count;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (pick->list[middle] < index)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

bool lt_pick_has(const lt_pick *pick, int64_t index) {
    int64_t i = lt_pick_below(pick, index);
    return i < pick->count && lt_pick_at(pick, i) == index;
}
