# Runs on the emulator in a build that has it, and otherwise on the card, if there is one.
lt_add_suite(cuda lt_cuda_loader lt_op_cases)

if(TARGET lt_cuda AND NOT LAYERTAP_EMULATE_CUDA)
  get_filename_component(toolkit_programs ${CMAKE_CUDA_COMPILER} DIRECTORY)
  add_test(NAME machine_code
           COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/machine_code.py $<TARGET_FILE:lt_cuda>
                   ${toolkit_programs} ${PROJECT_SOURCE_DIR}/.tools/disassembler/nvidia/cu13/bin)
  set_tests_properties(machine_code PROPERTIES SKIP_RETURN_CODE 77)
endif()
