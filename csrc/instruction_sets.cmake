# Sets up the C++ compiler, builds the CPU kernels as one library for each instruction set, and lists
# those in `instruction_sets`. Whatever includes instruction_sets.h links `instruction_set_loader`.

set(oldest_GNU 11)
set(oldest_Clang 16)
set(oldest_AppleClang 16)
set(oldest ${oldest_${CMAKE_CXX_COMPILER_ID}})
if(NOT oldest OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS oldest)
  message(FATAL_ERROR
    "univfast needs GCC ${oldest_GNU}, Clang ${oldest_Clang} or Apple Clang ${oldest_AppleClang}, "
    "or later, but ${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_ID} "
    "${CMAKE_CXX_COMPILER_VERSION}. Set CXX to choose another compiler.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(${CMAKE_CURRENT_LIST_DIR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-psabi>")

find_package(Threads REQUIRED)
add_library(instruction_set_loader INTERFACE)
target_link_libraries(instruction_set_loader INTERFACE Threads::Threads ${CMAKE_DL_LIBS})

# The screens are the sources that include common/integer_gemm.h.
set(here ${CMAKE_CURRENT_LIST_DIR})
file(GLOB screens CONFIGURE_DEPENDS
  ${here}/gmm/cpu*.cpp ${here}/neighbors/cpu*.cpp ${here}/common/cpu_integer_peak.cpp)
file(GLOB others CONFIGURE_DEPENDS ${here}/*/cpu*.cpp)
list(REMOVE_ITEM others ${screens})

function(compile_kernels target namespace)
  set_target_properties(${target} PROPERTIES VISIBILITY_INLINES_HIDDEN ON)
  target_compile_definitions(${target} PRIVATE UNIVFAST_BACKEND=${namespace})
  target_compile_options(${target} PRIVATE
    -fno-math-errno $<$<CXX_COMPILER_ID:GNU>:-fopenmp-simd> ${ARGN})
endfunction()

# Compiles the kernels into the namespace univfast::<base>, with the flags that follow. An
# instruction set that is not its own base compiles only the screens, and shares the other objects.
function(add_instruction_set name base)
  if(name STREQUAL base)
    add_library(${base}_others OBJECT ${others})
    compile_kernels(${base}_others ${base} ${ARGN})
  endif()
  add_library(${name} MODULE ${screens} $<TARGET_OBJECTS:${base}_others>)
  compile_kernels(${name} ${base} ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX _C. SUFFIX .so)
  add_dependencies(instruction_set_loader ${name})
  set(instruction_sets ${instruction_sets} ${name} PARENT_SCOPE)
endfunction()

# Ask the compiler, since a cross-build's target need not be CMAKE_SYSTEM_PROCESSOR.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" UNIVFAST_X86)
check_cxx_symbol_exists(__aarch64__ "" UNIVFAST_ARM)

add_instruction_set(baseline baseline)
if(UNIVFAST_X86)
  set(avx2_flags -mavx2 -mfma -mf16c -mbmi -mbmi2)
  add_instruction_set(avx2 avx2 ${avx2_flags})
  add_instruction_set(avxvnni avx2 ${avx2_flags} -mavxvnni)
  add_instruction_set(avx512 avx512
    ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
elseif(UNIVFAST_ARM)
  add_instruction_set(dotprod dotprod -march=armv8.2-a+dotprod)
endif()
