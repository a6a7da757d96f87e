from django.db import transaction

from wsqueue.integrations.django import WSQueue

from .models import Invoice, Order

queues = WSQueue()


@transaction.atomic  # the order and the message, or neither
def place_order(item):
    order = Order.objects.create(item=item)
    queues.publish("Orders.Placed", {"id": order.id}, queue="orders")
    return order


@queues.handler("orders", concurrency=4)
def invoice(message):
    Invoice.objects.create(order_id=message.payload["id"])  # commits with the message's removal
