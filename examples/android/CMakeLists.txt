# tmac export w4g32:1024x4096 -o out --target snapdragon-8-gen-3 --os android
# cmake -S examples/android -B build -Dtmac_DIR=$PWD/out -DANDROID_ABI=arm64-v8a \
#       -DCMAKE_TOOLCHAIN_FILE=$ANDROID_NDK/build/cmake/android.toolchain.cmake
# cmake --build build
cmake_minimum_required(VERSION 3.16)
project(layer C)
find_package(tmac CONFIG REQUIRED)

# For an app: the kernels go inside its own native library.
add_library(multiply SHARED multiply.c)
target_link_libraries(multiply PRIVATE tmac::tmac)

# For `adb push build/layer /data/local/tmp && adb shell /data/local/tmp/layer`.
add_executable(layer ../layer.c)
target_link_libraries(layer tmac::tmac m)
