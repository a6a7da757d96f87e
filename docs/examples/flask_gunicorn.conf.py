from contextlib import suppress

from flask_shop import queues

from wsqueue import WSQueueError

wsgi_app = "flask_shop:create_app()"
workers = 4
preload_app = True
raw_env = ["FLASK_WSQUEUE_START_ON_REQUEST=true"]
services = []  # each worker has its own copy


def post_worker_init(worker):
    services.extend(queues.services(worker.wsgi))
    # An error here would stop gunicorn. If the database is away, a later request starts them.
    with suppress(WSQueueError):
        for service in services:
            service.start()


def worker_exit(server, worker):
    for service in services:
        service.stop(timeout=20)
