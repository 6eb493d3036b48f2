# Sets CMAKE_CUDA_ARCHITECTURES to this machine's cards. CMake's own `native` fails without a card,
# and on one that is too old for the kernels or too new for nvcc.
execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
  OUTPUT_VARIABLE cards RESULT_VARIABLE failed ERROR_QUIET)
if(failed)
  set(cards "")
endif()
string(REGEX MATCHALL "[0-9]+\\.[0-9]" cards "${cards}")
list(TRANSFORM cards REPLACE "\\." "")

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
string(REGEX MATCHALL "[0-9]+" known "${known}")
list(SORT known COMPARE NATURAL ORDER DESCENDING)

# Each gets the newest code that it runs. That includes PTX, which a later card's driver compiles.
set(CMAKE_CUDA_ARCHITECTURES "")
foreach(card IN LISTS cards)
  foreach(code IN LISTS known)
    if(code GREATER_EQUAL 75 AND code LESS_EQUAL card)
      list(APPEND CMAKE_CUDA_ARCHITECTURES ${code})
      break()
    endif()
  endforeach()
endforeach()
list(REMOVE_DUPLICATES CMAKE_CUDA_ARCHITECTURES)

if(NOT CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80)
endif()
message(STATUS "CUDA architectures: ${CMAKE_CUDA_ARCHITECTURES}")
