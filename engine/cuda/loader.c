#include "cuda/loader.h"

#include "base/util.h"
#include "cuda/module.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

bool lt_cuda_is_emulated(void) {
    return LT_CUDA_EMULATED;
}

bool lt_cuda_needs_self_test(void) {
    return !LT_CUDA_EMULATED || getenv("LAYERTAP_EMULATOR_SELF_TEST");
}

bool lt_cuda_has_driver(void) {
    return dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
}

// Beside the executable, as in a build folder, or where it is installed.
static lt_code find_module(char path[PATH_MAX], lt_error *err) {
    char program[PATH_MAX];
    ssize_t length = readlink("/proc/self/exe", program, sizeof program);
    const char *slash = length > 0 ? memrchr(program, '/', (size_t)length) : NULL;
    if (!slash)
        return lt_fail(err, LT_UNAVAILABLE,
                       "cannot look for the CUDA module: /proc is not mounted");
    int folder = (int)(slash - program);
    static const char *const places[] = {".", LT_CUDA_INSTALLED_FOLDER};
    for (int i = 0; i < LT_COUNT(places); i++) {
        int bytes =
            snprintf(path, PATH_MAX, "%.*s/%s/%s", folder, program, places[i], LT_CUDA_MODULE);
        if (bytes < PATH_MAX && access(path, F_OK) == 0)
            return LT_OK;
    }
    return lt_fail(err, LT_UNAVAILABLE, "the CUDA module, %s, is in neither %.*s nor %s from there",
                   LT_CUDA_MODULE, folder, program, LT_CUDA_INSTALLED_FOLDER);
}

// Neither the driver nor the module is ever unloaded: both leave threads and exit handlers behind.
lt_code lt_cuda_open(const lt_cuda_options *options, lt_backend **backend, lt_error *err) {
    if (!LT_CUDA_EMULATED && !lt_cuda_has_driver())
        return lt_fail(err, LT_UNAVAILABLE, "there is no NVIDIA driver (%s)", dlerror());
    if (!LT_CUDA_BUILT)
        return lt_fail(err, LT_UNAVAILABLE,
                       "layertap was built without the CUDA toolkit; rebuild it with nvcc on PATH");
    char path[PATH_MAX];
    LT_TRY(find_module(path, err));
    void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!module)
        return lt_fail(err, LT_UNAVAILABLE,
                       "cannot load the CUDA module (%s); install cuBLAS (pip install "
                       "'nvidia-cublas<14'), or add its folder to LD_LIBRARY_PATH",
                       dlerror());
    const lt_cuda_exports *exports = dlsym(module, LT_CUDA_MODULE_SYMBOL);
    if (!exports || strcmp(exports->version, LT_VERSION) != 0)
        return lt_fail(err, LT_UNAVAILABLE, "%s is not layertap %s's CUDA module; reinstall it",
                       path, LT_VERSION);
    return exports->open(options, backend, err);
}
