# Builds the CUDA sources as plain C++ against the headers in this folder.
cmake_minimum_required(VERSION 3.24)
project(univfast_emulation LANGUAGES CXX)

get_filename_component(csrc ../../csrc ABSOLUTE)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB kernels CONFIGURE_DEPENDS ${csrc}/*/*.cu)
set(card collectives.cpp fibers.cpp races.cpp)
pybind11_add_module(_emulation NO_EXTRAS module.cpp ${csrc}/kernels.cpp ${card} ${kernels})
target_include_directories(_emulation PRIVATE . ${csrc})
target_compile_definitions(_emulation PRIVATE UNIVFAST_BACKEND=cuda_kernels)
# Shadow stacks and fortified jumps would both object to fibers.
target_compile_options(_emulation PRIVATE -fno-strict-aliasing -fcf-protection=none -U_FORTIFY_SOURCE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(_emulation PRIVATE -mf16c)
endif()
set_source_files_properties(${card} PROPERTIES COMPILE_OPTIONS "-O3;-Wall;-Wextra")

# `thread` only inserts the calls that races.cpp answers. A GPU faults on a misaligned access too.
set(checks -fsanitize=thread,alignment,bounds -fno-sanitize-recover=all
  --param=tsan-instrument-func-entry-exit=0)
set_source_files_properties(${kernels} PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "${checks};-O1;-g1;-Wall;-Wextra;-Wno-unknown-pragmas")
target_link_options(_emulation PRIVATE -fsanitize=address,alignment,bounds)
