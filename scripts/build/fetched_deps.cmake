# Included by CMake right after ONNX Runtime's project() call. It corrects the address of each
# archive as soon as ONNX Runtime has read that archive's line of deps.txt.
function(noxyard_place_archive variable access value)
  if(NOT access STREQUAL "MODIFIED_ACCESS")
    return()
  endif()
  string(REPLACE "DEP_SHA1_" "DEP_URL_" url_variable "${variable}")
  set(url "${${url_variable}}")

  # GitLab has repacked the Eigen archive that releases 1.21.0 to 1.22.0 pin, so its hash no longer
  # fits. This takes the same commit from where 1.22.1 does, unless the checkout has the original.
  set(commit 1d8b82b0740839c0de7f1242a3585e3390ff5f33)
  set(archive "archive/${commit}/eigen-${commit}.zip")
  if(value STREQUAL "5ea4d05e62d7f954a46b3213f9b2535bdd866803"
     AND url STREQUAL "https://gitlab.com/libeigen/eigen/-/${archive}"
     AND NOT EXISTS "${REPO_ROOT}/mirror/gitlab.com/libeigen/eigen/-/${archive}")
    set(url "https://github.com/eigen-mirror/eigen/${archive}")
    set(${variable} 05b19b49e6fbb91246be711d801160528c135e34 PARENT_SCOPE)
  endif()

  # Before 1.24, ONNX Runtime itself looks for a mirror only inside the checkout.
  if(onnxruntime_CMAKE_DEPS_MIRROR_DIR AND url MATCHES "^https://(.*)")
    if(EXISTS "${onnxruntime_CMAKE_DEPS_MIRROR_DIR}/${CMAKE_MATCH_1}")
      set(url "${onnxruntime_CMAKE_DEPS_MIRROR_DIR}/${CMAKE_MATCH_1}")
    endif()
  endif()
  set(${url_variable} "${url}" PARENT_SCOPE)
endfunction()

if(EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/deps.txt")
  file(STRINGS "${CMAKE_CURRENT_SOURCE_DIR}/deps.txt" noxyard_lines REGEX "^[^#]")
  foreach(noxyard_line IN LISTS noxyard_lines)
    list(GET noxyard_line 0 noxyard_name)
    variable_watch(DEP_SHA1_${noxyard_name} noxyard_place_archive)
  endforeach()
endif()
