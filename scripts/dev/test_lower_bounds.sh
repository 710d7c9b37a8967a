#!/usr/bin/env bash
# Test the core and each extra with the oldest versions that setup.cfg allows, each in an environment of its own.
#
#   scripts/dev/test_lower_bounds.sh             # all of them
#   scripts/dev/test_lower_bounds.sh core jax    # only these
#
# The environments stay in .venv-lowest. On Linux, UV_TORCH_BACKEND=cpu saves the download of torch's CUDA libraries.
set -euo pipefail
cd "$(dirname "$0")/../.."

all=(core tensorflow keras torch jax dali lightning transformers huggingface monai medical codecs sentencepiece ray s3
  tensorflow-cuda jax-cuda dali-cuda)
root=$PWD/.venv-lowest
python=${PYTHON:-3.11}  # The oldest versions have no wheels for the newest Pythons.
backend_tests=(tests/backends/test_{same_batches,devices,transfers}.py)

# Sets what to install, the modules that must then import, the tests, and what else those tests need.
describe() {
  extras=$1
  modules=feedline
  keras_backend=tensorflow
  tests=()
  tools=()
  case $1 in
    core)
      extras=
      tests=(tests/{agent,cli,compiled,config,fields,plan,preprocess,released,runtime,series,store,volume}
        tests/compat/test_{numba,zstd}.py tests/metrics/test_meters.py tests/speech/test_{batches,kernels}.py
        tests/test_{dataset,interface}.py -m "not slow") ;;
    tensorflow)
      modules=tensorflow,keras
      tests=("${backend_tests[@]}" tests/backends/test_{tensorflow,tf_devices,tf_position,in_graph}.py
        tests/compat/test_{keras,tensorflow}.py tests/models/test_dqn.py tests/test_callbacks.py
        tests/doctor/test_{cudnn,rehearsal}.py -m "not slow") ;;
    keras)
      extras=keras,torch,jax
      modules=keras,torch,jax
      keras_backend=jax
      tests=(tests/models/test_keras_backends.py)
      tools=(jiwer) ;;
    torch | jax)
      modules=$1
      tests=("${backend_tests[@]}" tests/backends/test_processes.py tests/compat/test_jax.py -k "$1 and not tfrecord") ;;
    dali)
      modules=nvidia.dali
      tests=("${backend_tests[@]}" -k "dali and not tfrecord") ;;
    lightning)
      modules=lightning
      tests=(tests/integrations/test_lightning.py) ;;
    transformers)
      modules=transformers
      tests=(tests/speech/test_processors.py -k "from_fields or left_out or librispeech or 128_mels") ;;
    huggingface)
      modules=accelerate,transformers
      tests=(tests/integrations/test_{huggingface,launchers}.py -k "huggingface or accelerate") ;;
    monai)
      modules=monai
      tests=(tests/scripts/test_scripts.py tests/test_docs.py -k "unet or segmentation") ;;
    medical)
      modules=pydicom,jpeg_ls,pylibjpeg,openjpeg,nrrd,gdcm,SimpleITK
      tests=(tests/preprocess/volume/test_{dicom,formats}.py) ;;
    codecs)
      modules=av
      tests=(tests/speech/test_audio.py) ;;
    sentencepiece)
      modules=sentencepiece
      tests=(tests/speech/test_vocabulary.py) ;;
    ray)
      modules=ray
      tests=(tests/compat/test_ray.py tests/preprocess/test_survival.py -k ray) ;;
    s3)
      modules=s3fs
      tests=(tests/store/test_remote.py -k "bucket or behind_urls or prefix or small_cache or server")
      tools=(flask flask-cors "moto[s3]") ;;
    tensorflow-cuda | jax-cuda | dali-cuda) ;;  # Only resolved: they add gigabytes that only a GPU would run.
    *)
      echo "There is no extra called $1 to test. Choose from: ${all[*]}" >&2
      exit 2 ;;
  esac
}

check() {
  local venv=$root/$1
  local lowest=(--quiet --python "$venv" --resolution lowest-direct)
  describe "$1"
  uv venv --quiet --clear --python "$python" "$venv"
  if [ ${#tests[@]} -eq 0 ]; then
    uv pip compile "${lowest[@]}" --extra "$extras" --output-file "$venv/versions.txt" setup.cfg
    return
  fi
  uv pip install "${lowest[@]}" --editable ".${extras:+[$extras]}"
  uv pip freeze --quiet --python "$venv" --exclude-editable > "$venv/versions.txt"
  # The tests' own tools may be new, but must not lift what is being tested.
  uv pip install --quiet --python "$venv" --constraint "$venv/versions.txt" \
    hypothesis psutil pytest pytest-timeout ${tools[@]+"${tools[@]}"}
  export KERAS_BACKEND=$keras_backend
  "$venv/bin/python" -c "import $modules"  # Else the tests of a broken install would skip.
  "$venv/bin/pytest" --quiet -rfE -p no:cacheprovider "${tests[@]}" | tee "$venv/tests.log"
  grep --quiet '[0-9] passed' "$venv/tests.log"
}

[ $# -gt 0 ] || set -- "${all[@]}"
for name in "$@"; do
  describe "$name"
done
if ! command -v uv > /dev/null; then
  echo "This needs uv, whose resolver can choose the oldest versions. Install it with: pip install uv" >&2
  exit 3
fi

unset CI  # The tests of the frameworks that an environment lacks must skip.
export NUMBA_CACHE_DIR=$root/numba
failed=()
for name in "$@"; do
  echo "== $name"
  # Not `check || ...`, within which bash would go on after a command that fails.
  set +e
  (set -e; check "$name")
  [ $? -eq 0 ] || failed+=("$name")
  set -e
done
if [ ${#failed[@]} -gt 0 ]; then
  echo "Failed at their lower bounds: ${failed[*]}. The versions are in .venv-lowest/NAME/versions.txt." >&2
  exit 1
fi
