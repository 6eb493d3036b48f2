# Builds the CUDA sources as plain C++ against the headers in this folder, with AddressSanitizer.
cmake_minimum_required(VERSION 3.24)
project(univfast_emulation LANGUAGES CXX)

set(UNIVFAST_SOURCE ${CMAKE_CURRENT_SOURCE_DIR}/../../csrc CACHE PATH "The kernels to emulate")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB kernels CONFIGURE_DEPENDS ${UNIVFAST_SOURCE}/*/*.cu)
pybind11_add_module(_emulation NO_EXTRAS module.cpp fibers.cpp ${UNIVFAST_SOURCE}/kernels.cpp ${kernels})
target_include_directories(_emulation PRIVATE . ${UNIVFAST_SOURCE})
target_compile_definitions(_emulation PRIVATE UNIVFAST_BACKEND=cuda_kernels)
# Shadow stacks and fortified jumps would both object to fibers.
target_compile_options(_emulation PRIVATE -O1 -fno-strict-aliasing -fcf-protection=none -U_FORTIFY_SOURCE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(_emulation PRIVATE -mf16c)
endif()

# A GPU faults on a misaligned access too. Fibers' stacks are left unchecked.
set(sanitizers -fsanitize=address,alignment -fno-sanitize-recover=all)
set_source_files_properties(${kernels} PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "${sanitizers};--param=asan-stack=0;-g1;-Wall;-Wextra;-Wno-unknown-pragmas")
target_link_options(_emulation PRIVATE ${sanitizers})
