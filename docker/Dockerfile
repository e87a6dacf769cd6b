# Lockstep and its examples, for CPUs. From the top of the sources:
#   docker build --file docker/Dockerfile --tag lockstep .
# The stage "sdk" also has the compiler and the headers, to build your own program.

# Any Debian or Ubuntu image. The two must be of one release.
ARG BASE=docker.io/library/debian:12-slim
ARG SDK_BASE=${BASE}

FROM ${SDK_BASE} AS sdk
WORKDIR /src/lockstep
COPY scripts/install scripts/
RUN scripts/install build
COPY . .
ARG CMAKE_FLAGS=
RUN --mount=type=cache,id=lockstep,target=/ccache docker/build-lockstep -DLOCKSTEP_CUDA=OFF ${CMAKE_FLAGS}

FROM ${BASE} AS runtime
COPY --from=sdk /opt/lockstep/ /usr/local/
RUN /usr/local/share/lockstep/prepare-runtime
# Containers deny the ptrace that Open MPI's single-copy transfers need.
ENV OMPI_MCA_btl_vader_single_copy_mechanism=none
USER 10001:10001
WORKDIR /job
ENTRYPOINT ["tini", "--"]
CMD ["lockstep", "doctor"]
