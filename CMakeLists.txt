cmake_minimum_required(VERSION 3.26)
project(univfast LANGUAGES CXX)

option(UNIVFAST_CUDA "Build the CUDA kernels if nvcc is found" ON)

include(csrc/instruction_sets.cmake)
install(TARGETS ${instruction_sets} DESTINATION univfast)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# NO_EXTRAS: link-time optimisation would only slow the build.
pybind11_add_module(_C NO_EXTRAS csrc/bindings.cpp)
target_link_libraries(_C PRIVATE instruction_set_loader)
install(TARGETS _C DESTINATION univfast)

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
