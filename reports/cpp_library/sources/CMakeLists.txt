cmake_minimum_required(VERSION 3.18)
project(gemmtune LANGUAGES CXX)

include(GNUInstallDirs)
find_package(Threads REQUIRED)
# Only cuda.h is needed, since the driver is opened at run time.
find_path(GEMMTUNE_CUDA_INCLUDE_DIR cuda.h
  HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_HOME ENV CUDA_PATH
  PATHS /usr/local/cuda
  PATH_SUFFIXES include)
if(NOT GEMMTUNE_CUDA_INCLUDE_DIR)
  message(FATAL_ERROR "gemmtune needs cuda.h, of CUDA 12 or later. Set CUDAToolkit_ROOT to a toolkit, or to the "
    "folder nvidia/cu13 that `pip install nvidia-cuda-runtime` makes.")
endif()

add_library(gemmtune src/cubins.cpp src/driver.cpp src/gemm.cpp src/lookup.cpp src/pack.cpp src/pack_fp4.cpp src/tables.cpp)
add_library(gemmtune::gemmtune ALIAS gemmtune)
target_compile_features(gemmtune PUBLIC cxx_std_17)
# A fused multiply-add could round the scheduler's estimate otherwise than Python does, and so split K otherwise.
target_compile_options(gemmtune PRIVATE -ffp-contract=off $<$<CONFIG:>:-O2>)
target_include_directories(gemmtune
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_include_directories(gemmtune SYSTEM PRIVATE ${GEMMTUNE_CUDA_INCLUDE_DIR})
target_link_libraries(gemmtune PRIVATE ${CMAKE_DL_LIBS} ${CMAKE_THREAD_LIBS_INIT})
set_target_properties(gemmtune PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)

install(TARGETS gemmtune EXPORT gemmtune)
install(FILES include/gemmtune.h TYPE INCLUDE)
install(EXPORT gemmtune NAMESPACE gemmtune:: FILE gemmtuneConfig.cmake
  DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/gemmtune)
