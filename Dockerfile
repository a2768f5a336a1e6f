# docker build --target cpu -t layertap .
# docker run -p 127.0.0.1:50051:50051 -v layertap-models:/var/cache/layertap \
#     -v "$PWD/private/tokens:/run/secrets/tokens:ro" layertap \
#     --model openai-community/gpt2 --token-file /run/secrets/tokens
#
# docs/deployment.md shows how to make that file.
#
# For a GPU, build --target cuda and run with --gpus all. CMAKE_OPTIONS are for the build, as in
# --build-arg CMAKE_OPTIONS=-DLAYERTAP_CUDA_ARCHITECTURES=90.
ARG BASE=debian:12-slim
ARG CUDA_BUILD_BASE=nvidia/cuda:13.2.2-devel-ubuntu24.04
ARG CUDA_BASE=nvidia/cuda:13.2.2-runtime-ubuntu24.04

# The CPU's stages come first, since Docker's legacy builder runs every stage before its target.
FROM ${BASE} AS cpu-build
ARG CMAKE_BUILD_PARALLEL_LEVEL
ARG CMAKE_OPTIONS
COPY . /src
RUN /src/.dev/image.sh stage -DLAYERTAP_CUDA=OFF $CMAKE_OPTIONS

FROM ${BASE} AS cpu
COPY --from=cpu-build /staged/ /usr/local/
RUN /usr/local/share/layertap/image.sh finish
ENV HF_HOME=/var/cache/layertap LAYERTAP_LISTEN=0.0.0.0:50051 LAYERTAP_DEVICE=cpu
USER 10001:10001
EXPOSE 50051
HEALTHCHECK --interval=15s --timeout=10s --start-period=30m CMD ["layertap-server", "--health-check"]
ENTRYPOINT ["layertap-server"]

FROM ${CUDA_BUILD_BASE} AS cuda-build
ARG CMAKE_BUILD_PARALLEL_LEVEL
ARG CMAKE_OPTIONS
COPY . /src
RUN /src/.dev/image.sh stage -DLAYERTAP_CUDA=ON $CMAKE_OPTIONS

FROM ${CUDA_BASE} AS cuda
COPY --from=cuda-build /staged/ /usr/local/
RUN /usr/local/share/layertap/image.sh finish
ENV HF_HOME=/var/cache/layertap LAYERTAP_LISTEN=0.0.0.0:50051 LAYERTAP_DEVICE=cuda
USER 10001:10001
EXPOSE 50051
HEALTHCHECK --interval=15s --timeout=10s --start-period=30m CMD ["layertap-server", "--health-check"]
ENTRYPOINT ["layertap-server"]

# What is built without a --target.
FROM cpu
