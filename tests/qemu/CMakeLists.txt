# Builds the CPU kernels as the package does, with a server in place of the Python module.
cmake_minimum_required(VERSION 3.26)
project(univfast_qemu LANGUAGES CXX)

include(../../csrc/instruction_sets.cmake)
add_executable(server server.cpp)
target_link_libraries(server PRIVATE instruction_set_loader)
