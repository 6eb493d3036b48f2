cmake_minimum_required(VERSION 3.26)
project(univfast LANGUAGES CXX)

option(UNIVFAST_CUDA "Build the CUDA kernels if nvcc is found" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-psabi>")

# NO_EXTRAS: link-time optimisation would mix code of different instruction sets.
pybind11_add_module(_C NO_EXTRAS csrc/bindings.cpp)
install(TARGETS _C DESTINATION univfast)

# Compiles the CPU kernels once more, into the namespace univfast::<name>.
function(add_instruction_set name)
  file(GLOB sources CONFIGURE_DEPENDS csrc/*/cpu*.cpp)
  add_library(${name} OBJECT csrc/kernels.cpp ${sources})
  target_compile_definitions(${name} PRIVATE UNIVFAST_BACKEND=${name})
  target_compile_options(${name} PRIVATE -fno-math-errno ${ARGN})
  target_link_libraries(${name} PUBLIC OpenMP::OpenMP_CXX)
  target_link_libraries(_C PRIVATE ${name})
endfunction()

# The linker keeps the first copy of an inline function, so the most portable objects come first.
add_instruction_set(baseline)

include(CheckLanguage)
if(UNIVFAST_CUDA)
  check_language(CUDA)
endif()
if(UNIVFAST_CUDA AND CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    include(csrc/cuda_architectures.cmake)
  endif()
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.0)
    message(FATAL_ERROR "The CUDA kernels need CUDA 12.0 or later, but ${CMAKE_CUDA_COMPILER} is "
      "${CMAKE_CUDA_COMPILER_VERSION}. To leave them out, pass -Ccmake.define.UNIVFAST_CUDA=OFF to pip.")
  endif()
  file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/*/*.cu)
  add_library(cuda_kernels OBJECT csrc/kernels.cpp ${cuda_sources})
  set_target_properties(cuda_kernels PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
  target_compile_definitions(cuda_kernels PRIVATE UNIVFAST_BACKEND=cuda_kernels)
  target_compile_options(cuda_kernels PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
  target_compile_definitions(_C PRIVATE UNIVFAST_WITH_CUDA)
  target_link_libraries(_C PRIVATE cuda_kernels)
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c -mbmi -mbmi2)
  add_instruction_set(avx2 ${avx2_flags})
  add_instruction_set(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  target_compile_definitions(_C PRIVATE UNIVFAST_WITH_X86)
endif()
