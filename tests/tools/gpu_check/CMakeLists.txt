add_executable(layertap-op-cases op_cases.c)
target_link_libraries(layertap-op-cases PRIVATE lt_op_cases lt_cuda_loader)
