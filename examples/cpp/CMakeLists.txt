cmake_minimum_required(VERSION 3.18)
project(gemmtune_example LANGUAGES CXX)

# Either build the exported folder as a part of this project, or find a copy that has been installed.
if(GEMMTUNE_FOLDER)
  add_subdirectory(${GEMMTUNE_FOLDER} gemmtune)
else()
  find_package(gemmtune REQUIRED)
endif()

# The library needs neither of these. The example itself calls the driver, for memory and graphs.
find_path(CUDA_INCLUDE_DIR cuda.h HINTS ${CUDAToolkit_ROOT} PATHS /usr/local/cuda PATH_SUFFIXES include REQUIRED)
find_library(CUDA_DRIVER NAMES cuda libcuda.so.1 HINTS ${CUDAToolkit_ROOT} PATHS /usr/local/cuda
  PATH_SUFFIXES lib64/stubs REQUIRED)

add_executable(example main.cpp)
target_include_directories(example SYSTEM PRIVATE ${CUDA_INCLUDE_DIR})
target_link_libraries(example PRIVATE gemmtune::gemmtune ${CUDA_DRIVER})
