lt_add_folders(kernels)
