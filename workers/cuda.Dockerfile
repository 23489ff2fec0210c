# A worker for NVIDIA GPUs. torch's wheels hold CUDA, and the host gives the driver. Build from the project's root.
FROM python:3.11.16-slim-trixie
RUN useradd --uid 10001 --create-home framequeue && install -d -o framequeue /home/framequeue/.cache
# Triton builds its kernels' launchers with a C compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists/*
RUN --mount=source=constraints.txt,target=/constraints.txt \
    pip install --no-cache-dir --constraint /constraints.txt torch torchvision
RUN --mount=target=/source \
    pip install --no-cache-dir --constraint /source/constraints.txt '/source[worker,quantized,pictures]'
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY tasks /etc/framequeue/tasks
USER 10001
WORKDIR /home/framequeue
ENTRYPOINT ["framequeue"]
