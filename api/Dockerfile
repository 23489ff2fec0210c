# The API and the dispatcher. Neither has torch. Build from the project's root.
FROM python:3.11.16-slim-trixie
RUN useradd --uid 10001 --create-home framequeue
RUN --mount=target=/source pip install --no-cache-dir --constraint /source/constraints.txt '/source[api,dispatcher]'
COPY tasks /etc/framequeue/tasks
USER 10001
WORKDIR /home/framequeue
ENTRYPOINT ["framequeue"]
