from prometheus_client import CollectorRegistry, make_wsgi_app

from wsqueue import Broker
from wsqueue.integrations.prometheus import Collector

registry = CollectorRegistry()
registry.register(Collector(Broker()))
app = make_wsgi_app(registry)
