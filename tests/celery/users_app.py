"""Somebody's own Celery app, with tasks of its own."""

from celery import Celery

from framequeue.celery import register


def make(broker=None, backend=None, **service):
    app = Celery("shop", broker=broker, backend=backend, set_as_current=False)
    app.run = register(app, **service)

    @app.task(name="same", shared=False)
    def same(value):
        return value

    @app.task(name="field", shared=False)
    def field(results, name):
        return [result[name] for result in results]

    app.same, app.field = same, field
    return app


app = make()  # For `celery worker`, which has the addresses in its environment.
