cmake_minimum_required(VERSION 3.20)
project(classify C)

add_subdirectory(.. bitgrad)
add_executable(classify classify.c)
target_link_libraries(classify bitgrad::static)
