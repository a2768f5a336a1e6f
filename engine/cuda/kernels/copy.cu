// Copies: one between tensors, or many small ones in a launch.
#include "cuda/kernels/vectors.cuh"

namespace {

struct copy_task {
    const void *from;
    void *to;
    lt_dtype from_type, to_type;
    int32_t *faults;
    walk<2> plan;
    scaled_view scaled;
};

DEVICE int32_t saturate(float value) {
    if (is_nan(value))
        return 0;
    return value >= 2147483648.0F ? INT32_MAX : (int32_t)fmaxf(value, -2147483648.0F);
}

template <typename T, typename Task> DEVICE void move(const Task &task, int64_t from, int64_t to) {
    ((T *)task.to)[to] = ((const T *)task.from)[from];
}

template <typename Task>
DEVICE void convert(const Task &task, const scaled_view &scaled, int64_t from, int64_t to) {
    float value;
    if (task.from_type == LT_I32)
        value = (float)((const int32_t *)task.from)[from];
    else if (task.from_type == LT_BYTE)
        value = ((const uint8_t *)task.from)[from];
    else
        value = load(task.from, task.from_type, scaled, from);
    if (task.to_type == LT_I32) {
        ((int32_t *)task.to)[to] = saturate(value);
    } else if (task.to_type == LT_BYTE) {
        ((uint8_t *)task.to)[to] = (uint8_t)saturate(value);
    } else {
        store(task.to, task.to_type, to, value);
        if (is_finite(value) && !is_finite(round_to(task.to_type, value)))
            raise_fault(task.faults, LT_FAULT_OVERFLOW);
    }
}

template <typename Task>
DEVICE void copy_element(const Task &task, const scaled_view &scaled, int64_t from, int64_t to) {
    if (task.from_type != task.to_type || scaled.data)
        convert(task, scaled, from, to);
    else if (task.to_type == LT_F32 || task.to_type == LT_I32)
        move<uint32_t>(task, from, to);
    else if (task.to_type == LT_BYTE)
        move<uint8_t>(task, from, to);
    else
        move<uint16_t>(task, from, to);
}

__global__ void copy_kernel(const __grid_constant__ copy_task task) {
    FOR_EACH_ITEM(item, task.plan.items) {
        int64_t at[2];
        locate(task.plan, item, at);
        copy_element(task, task.scaled, at[0], at[1]);
    }
}

template <typename T>
__global__ void narrow_kernel(const float *from, T *to, int64_t quads, int32_t *faults) {
    FOR_EACH_ITEM(item, quads) {
        quad_values values;
        load_vector(values, from + item * QUAD);
        if (store_vector(to + item * QUAD, values))
            raise_fault(faults, LT_FAULT_OVERFLOW);
    }
}

bool narrows_in_quads(const copy_task &task) {
    const walk<2> &plan = task.plan;
    return task.from_type == LT_F32 && !task.scaled.data &&
           (task.to_type == LT_F16 || task.to_type == LT_BF16) && plan.rank == 1 &&
           plan.strides[0][0] == 1 && plan.strides[0][1] == 1 && plan.items % 4 == 0 &&
           (uintptr_t)task.from % 16 == 0 && (uintptr_t)task.to % 8 == 0;
}

// A thread of a small copy moves this many elements, or words of consecutive bytes.
enum { THREAD_UNITS = 8 };

// The width of the words that consecutive bytes move in. 0 for any other copy.
HOST_DEVICE int word_bytes(const lt_cuda_copy &copy) {
    if (copy.rank > 0 || copy.to_type != LT_BYTE)
        return 0;
    uintptr_t bits = (uintptr_t)copy.from | (uintptr_t)copy.to | (uintptr_t)copy.items;
    return bits % 16 == 0 ? 16 : bits % 4 == 0 ? 4 : 1;
}

HOST_DEVICE int unit_count(const lt_cuda_copy &copy) {
    return word_bytes(copy) ? copy.items / word_bytes(copy) : copy.items;
}

DEVICE void copy_part(const lt_cuda_copy &copy, int part) {
    const int word = word_bytes(copy), share = (int)blockDim.x * THREAD_UNITS;
    const int end = (int)smaller(unit_count(copy), (part + 1) * share);
    for (int unit = part * share + (int)threadIdx.x; unit < end; unit += (int)blockDim.x) {
        if (word == 16) {
            move<uint4>(copy, unit, unit);
        } else if (word == 4) {
            move<uint32_t>(copy, unit, unit);
        } else if (word == 1) {
            move<uint8_t>(copy, unit, unit);
        } else {
            int64_t from = 0, to = 0;
            for (int axis = 0, rest = unit; axis < copy.rank; rest /= copy.shape[axis++]) {
                from += rest % copy.shape[axis] * copy.strides[axis][0];
                to += rest % copy.shape[axis] * copy.strides[axis][1];
            }
            copy_element(copy, scaled_view{}, from, to);
        }
    }
}

__global__ void __launch_bounds__(ITEM_THREADS)
    small_copy_kernel(const __grid_constant__ lt_cuda_copy copy) {
    copy_part(copy, (int)blockIdx.x);
}

__global__ void __launch_bounds__(ITEM_THREADS)
    small_copies_kernel(const lt_cuda_copy *list, int count) {
    int low = 0;
    for (int high = count; high - low > 1;) {
        int middle = (low + high) / 2;
        if (list[middle].first_block <= (int)blockIdx.x)
            low = middle;
        else
            high = middle;
    }
    const lt_cuda_copy copy = list[low];
    copy_part(copy, (int)blockIdx.x - copy.first_block);
}

} // namespace

lt_code lt_cuda_run_COPY(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    const lt_tensor *from = &call->inputs[0], *to = &call->outputs[0];
    copy_task task = {
        address(from),       address(to),
        from->dtype,         to->dtype,
        call->faults,        plan_walk<2>(to->shape, 0, to->rank, {from->strides, to->strides}),
        scaled_view_of(from)};
    if (!narrows_in_quads(task))
        return launch(device, err, each_item(device, task.plan.items), copy_kernel, task);
    int64_t quads = task.plan.items / 4;
    if (to->dtype == LT_F16)
        return launch(device, err, each_item(device, quads), narrow_kernel<__half>,
                      (const float *)task.from, (__half *)task.to, quads, task.faults);
    return launch(device, err, each_item(device, quads), narrow_kernel<__nv_bfloat16>,
                  (const float *)task.from, (__nv_bfloat16 *)task.to, quads, task.faults);
}

lt_cuda_copy lt_cuda_describe_copy(const lt_call *call) {
    const lt_tensor *from = &call->inputs[0], *to = &call->outputs[0];
    const walk<2> plan = plan_walk<2>(to->shape, 0, to->rank, {from->strides, to->strides});
    const bool narrows = from->dtype != to->dtype && lt_dtype_bytes(to->dtype) == 2;
    lt_cuda_copy copy = {address(from),
                         address(to),
                         narrows ? call->faults : NULL,
                         from->dtype,
                         to->dtype,
                         (int32_t)plan.items,
                         0,
                         plan.rank};
    for (int axis = 0; axis < plan.rank; axis++) {
        copy.shape[axis] = (int32_t)plan.shape[axis];
        memcpy(copy.strides[axis], plan.strides[axis], sizeof copy.strides[axis]);
    }
    return copy;
}

lt_cuda_copy_grid lt_cuda_plan_copies(lt_cuda_copy *list, int count) {
    int64_t units = 0;
    for (int i = 0; i < count; i++)
        units += unit_count(list[i]);
    lt_cuda_copy_grid grid = {0, threads_for(units / count, THREAD_UNITS, ITEM_THREADS)};
    for (int i = 0; i < count; i++) {
        list[i].first_block = grid.blocks;
        grid.blocks += (int)lt_div_up(unit_count(list[i]), (int64_t)grid.threads * THREAD_UNITS);
    }
    return grid;
}

lt_code lt_cuda_run_copies(lt_cuda_device *device, const lt_cuda_copy *list, int count,
                           lt_cuda_copy_grid grid, lt_error *err) {
    return launch(device, err, {grid.blocks, grid.threads, 0}, small_copies_kernel, list, count);
}

lt_code lt_cuda_run_copy(lt_cuda_device *device, const lt_cuda_copy *copy, lt_error *err) {
    lt_cuda_copy planned = *copy;
    const lt_cuda_copy_grid grid = lt_cuda_plan_copies(&planned, 1);
    return launch(device, err, {grid.blocks, grid.threads, 0}, small_copy_kernel, planned);
}
