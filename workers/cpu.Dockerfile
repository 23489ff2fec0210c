# A worker for the CPU. Build from the project's root.
FROM python:3.11.16-slim-trixie
RUN useradd --uid 10001 --create-home framequeue && install -d -o framequeue /home/framequeue/.cache
# PyPI's torch would bring several GB of CUDA libraries.
RUN --mount=source=constraints.txt,target=/constraints.txt \
    pip install --no-cache-dir --constraint /constraints.txt \
    --index-url https://download.pytorch.org/whl/cpu --no-deps torch torchvision
RUN --mount=target=/source \
    pip install --no-cache-dir --constraint /source/constraints.txt '/source[worker,quantized,pictures]'
COPY tasks /etc/framequeue/tasks
USER 10001
WORKDIR /home/framequeue
ENTRYPOINT ["framequeue"]
