# shellcheck shell=bash
# Where the programs of an unpacked folder, $payload, find what they need.
: "${payload:?}" "${END_TIME:?}"

# Prints a Python that has PyTorch, if there is one.
find_python() {
  for candidate in ${PYTHON:-python3 python}; do
    "$candidate" -c 'import sys, torch; print(sys.executable)' 2>/dev/null && return
  done
}

# NCCL is often on a machine only as one of PyTorch's wheels.
nvidia_wheel_folders() {
  "$1" -c 'import glob, nvidia
print(":".join(lib for root in nvidia.__path__ for lib in glob.glob(root + "/*/lib")))' 2>/dev/null
}

python=$(find_python) || true
cuda_home=${CUDA_HOME:-/usr/local/cuda}
wheels=$([[ -z $python ]] || nvidia_wheel_folders "$python") || true
PATH=$PATH:$cuda_home/bin

# Stops a command when its own time is up, or that of the whole run.
limited() {
  local seconds=$((END_TIME - EPOCHSECONDS)) most=${STEP_SECONDS:-150}
  timeout --kill-after 5 $((seconds < 1 ? 1 : seconds < most ? seconds : most)) "$@"
}

# Runs a command with the folder's libraries and Open MPI. PyTorch must not see either.
bundled() {
  limited env "PATH=$payload/bin:$PATH" \
    "LD_LIBRARY_PATH=$payload/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}:$cuda_home/lib64${wheels:+:$wheels}" \
    "OPAL_PREFIX=$payload" "OPAL_BINDIR=$payload/bin" "OPAL_LIBDIR=$payload/lib" \
    "OPAL_SYSCONFDIR=$payload/mpi" "OPAL_PKGDATADIR=$payload/mpi/help" \
    "OMPI_MCA_mca_base_component_path=$payload/mpi/components" \
    "PMIX_MCA_mca_base_component_path=$payload/mpi/pmix" \
    PMIX_MCA_pcompress_base_silence_warning=1 \
    OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader NCCL_SOCKET_IFNAME=lo "$@"
}

# Usage: on_ranks N PROGRAM ARGS...
# One rank needs no mpirun, so it runs even where that cannot.
on_ranks() {
  if (($1 == 1)); then bundled "${@:2}"; else bundled "$payload/scripts/mpirun" -np "$@"; fi
}

# Usage: peer_on_ranks N ARGS...
peer_on_ranks() {
  local launcher=()
  if (($1 > 1)); then
    launcher=(-m torch.distributed.run --master-addr 127.0.0.1 --nproc-per-node "$1")
  fi
  GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo limited \
    "$python" "${launcher[@]}" "$payload/scripts/torch_ddp.py" "${@:2}"
}
