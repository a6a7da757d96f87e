from django.test import TransactionTestCase

from wsqueue.testing import drain

from .models import Invoice
from .orders import place_order, queues


class OrderTests(TransactionTestCase):
    def tearDown(self):
        queues.broker.purge("orders")  # Django empties only its own tables

    def test_an_order_is_invoiced(self):
        order = place_order("tea")
        drain(*queues.services())
        self.assertEqual(Invoice.objects.get().order, order)
