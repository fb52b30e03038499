# From the repository's root:
#   docker build -f deploy/Dockerfile --target cuda -t lockstep:cuda .
#   docker build -f deploy/Dockerfile --target cpu -t lockstep:cpu .

FROM python:3.12-slim-bookworm AS base
ENV PATH=/opt/lockstep/bin:$PATH HOME=/cache HF_HOME=/cache/huggingface
RUN useradd --uid 10001 --home-dir /cache --create-home lockstep
WORKDIR /cache
EXPOSE 8000 8001
ENTRYPOINT ["lockstep"]
CMD ["serve", "--host=0.0.0.0", "--probe-port=8001"]

FROM base AS compiler
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

FROM compiler AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /source

FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN python -m venv /opt/lockstep
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" torch==2.13.0
COPY --from=wheel /wheels /wheels
RUN pip install --no-cache-dir /wheels/*.whl
# An install succeeds without the C++ extensions, but would be slow, so the build checks for them.
RUN python -c "import lockstep.collectives.transports._shm, lockstep.model.kernels.cpu._portable"
USER 10001

# PyPI's torch brings CUDA, NCCL and Triton with it. Triton compiles its launchers at run time.
FROM compiler AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and tells neither the dynamic linker nor Triton.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
# NCCL loads these at run time. Without them it cannot use RDMA.
RUN apt-get update && apt-get install --yes --no-install-recommends libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
RUN python -m venv /opt/lockstep
RUN pip install --no-cache-dir torch==2.13.0
COPY --from=wheel /wheels /wheels
RUN pip install --no-cache-dir /wheels/*.whl
RUN python -c "import lockstep.collectives.transports._shm, triton"
USER 10001
