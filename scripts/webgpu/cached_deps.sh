# shellcheck shell=bash
# Sourced, with RUNNER VENV SCRIPT SWIFTSHADER [DAWN]: source ExecuTorch's SCRIPT so that it keeps
# SwiftShader and Dawn in those cache folders, and installs nothing into the system. With no DAWN,
# the user's DAWN_PREBUILT_DIR stands. With NOXYARD_VULKAN_DRIVER, that manifest replaces
# SwiftShader's, and SWIFTSHADER is a temporary folder.

_script=$3 _swiftshader=$4 _dawn=${5:-} _caches=("${@:4}")

# Of the environment, only its CMake is needed. The rest must not end up among the exports.
_own_path=$PATH
_activated_path=$(bash "$(dirname "${BASH_SOURCE[0]}")/activated.sh" "$1" "$2" printenv PATH)
PATH=${_activated_path##*$'\n'}
_activated_path=$PATH
set --

# The script takes any folder that exists for a finished one.
for _cache in "${_caches[@]}"; do
    exec {_lock}>"$_cache/lock"
    flock "$_lock"
    [ -e "$_cache/complete" ] || rm -rf "$_cache/files"
done

# So an empty manifest keeps it from fetching a SwiftShader that nothing would use.
if [ -n "${NOXYARD_VULKAN_DRIVER:-}" ]; then
    mkdir -p "$_swiftshader/files/build/Linux"
    touch "$_swiftshader/files/build/Linux/vk_swiftshader_icd.json"
fi
_own_libraries=${LD_LIBRARY_PATH:-}

# It carries on when these fail. An image has what they would install; a host is the user's.
for _installer in sudo apt-get add-apt-repository conda; do
    eval "$_installer() { echo \"Not run: $_installer \$*\"; return 1; }"
done

# It has a variable for Dawn's folder. SwiftShader's has to be replaced in its text.
[ -z "$_dawn" ] || DAWN_PREBUILT_DIR=$_dawn/files
_text=$(<"$_script")
[[ $_text == */tmp/swiftshader* ]] || echo "$_script does not use /tmp/swiftshader: it is not cached."
_text=${_text//'/tmp/swiftshader'/'${_swiftshader}/files'}
_text=${_text//'${BASH_SOURCE[0]}'/'${_script}'}
# shellcheck disable=SC1090
source <(printf '%s\n' "$_text")
set +x

if [ -n "${NOXYARD_VULKAN_DRIVER:-}" ]; then
    export VK_ICD_FILENAMES=$NOXYARD_VULKAN_DRIVER VK_DRIVER_FILES=$NOXYARD_VULKAN_DRIVER
    LD_LIBRARY_PATH=$_own_libraries
    unset WEBGPU_USING_SWIFTSHADER
fi

touch "${_caches[@]/%//complete}"
[ "$PATH" != "$_activated_path" ] || PATH=$_own_path
