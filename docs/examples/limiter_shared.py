from wsqueue import Broker, CallQueue, Consumer, Limit, RateLimiter, RatePool

broker = Broker()  # from WSQUEUE_DSN
limiter = RateLimiter(
    pools={"crm": RatePool(Limit(50, per=1), Limit(100_000, per=86_400))},
    queues={
        "web": CallQueue("crm", order=1, timeout=10),
        "background": CallQueue("crm", order=2, timeout=30, share=0.8),
    },
    broker=broker,
)


def show_customer(crm, number):
    """For the web workers."""
    return limiter.run(lambda: crm.get(number), "web")


def order_sync(crm):
    """For the background process, which passes it to wsqueue.run()."""

    @limiter.limited("background")
    def push(message):
        crm.push(message.payload)

    return Consumer(broker, "orders", push)
