# A worker for Inferentia2. 2.28 is the last SDK whose NxD Inference supports it. Build from the project's root.
FROM public.ecr.aws/neuron/pytorch-inference-neuronx:2.9.0-neuronx-py312-sdk2.28.0-ubuntu24.04
RUN useradd --uid 10001 --create-home framequeue && install -d -o framequeue /home/framequeue/.cache
# The SDK's packages work only with each other, so pip must leave them as they are.
RUN --mount=target=/source \
    pip list --format=freeze | grep -iE '^(torch|transformers==|numpy==|protobuf==|neuronx|libneuronxla|nki)' > /sdk.txt \
    && pip install --no-cache-dir --constraint /sdk.txt --constraint /source/constraints-neuron.txt '/source[neuron]'
# The base image sets these up for TorchServe.
ENV TEMP=/tmp
HEALTHCHECK NONE
COPY tasks /etc/framequeue/tasks
USER 10001
WORKDIR /home/framequeue
ENTRYPOINT ["framequeue"]
