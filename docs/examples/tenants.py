from wsqueue import Broker, CallQueue, Consumer, Limit, RateLimiter, RatePool

broker = Broker()
limiter = RateLimiter({"crm": RatePool(Limit(2, per=1))}, {"sync": CallQueue("crm")}, broker=broker)


def request_sync(account, contact):
    broker.publish("Contact.Sync", {"contact": contact}, queue="crm", tenant=account)


def sync(message):
    with limiter.slot("sync", key=message.tenant):  # two calls a second for each account
        print(f"{message.tenant} {message.payload['contact']}")


consumer = Consumer(broker, "crm", sync, concurrency=8, tenant_concurrency=2)
