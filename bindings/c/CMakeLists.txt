# Builds the library with cargo. After `add_subdirectory`, link `bitgrad::static` or `bitgrad::shared`.
cmake_minimum_required(VERSION 3.20)
project(bitgrad C)

set(BITGRAD_PROFILE release CACHE STRING "Cargo's profile for bitgrad")
set(BITGRAD_TARGET_DIR "${CMAKE_CURRENT_BINARY_DIR}/cargo" CACHE PATH "Where cargo builds bitgrad")
find_program(CARGO cargo HINTS "$ENV{HOME}/.cargo/bin" REQUIRED)
find_package(Threads REQUIRED)

string(REGEX REPLACE "^dev$" "debug" folder "${BITGRAD_PROFILE}")
set(built "${BITGRAD_TARGET_DIR}/${folder}")
set(static "${built}/${CMAKE_STATIC_LIBRARY_PREFIX}bitgrad${CMAKE_STATIC_LIBRARY_SUFFIX}")
set(shared "${built}/${CMAKE_SHARED_LIBRARY_PREFIX}bitgrad${CMAKE_SHARED_LIBRARY_SUFFIX}")

# Cargo knows what is out of date, so it is always asked.
add_custom_target(bitgrad_cargo
  COMMAND "${CARGO}" build --locked --profile "${BITGRAD_PROFILE}" --target-dir "${BITGRAD_TARGET_DIR}"
  WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
  BYPRODUCTS "${static}" "${shared}"
  USES_TERMINAL)

add_library(bitgrad::static STATIC IMPORTED GLOBAL)
set_target_properties(bitgrad::static PROPERTIES IMPORTED_LOCATION "${static}")
if(WIN32)
  target_link_libraries(bitgrad::static INTERFACE ntdll userenv ws2_32)
else()
  target_link_libraries(bitgrad::static INTERFACE Threads::Threads ${CMAKE_DL_LIBS} m)
endif()

add_library(bitgrad::shared SHARED IMPORTED GLOBAL)
set_target_properties(bitgrad::shared PROPERTIES
  IMPORTED_LOCATION "${shared}" IMPORTED_IMPLIB "${shared}.lib" IMPORTED_NO_SONAME TRUE)

foreach(library bitgrad::static bitgrad::shared)
  target_include_directories(${library} INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}/include")
  add_dependencies(${library} bitgrad_cargo)
endforeach()
