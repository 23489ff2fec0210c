"""The Celery worker of one model: it claims jobs, reads their inputs, runs the model and commits the results."""

MODEL_PROCESS = "framequeue.workers.model_process"
