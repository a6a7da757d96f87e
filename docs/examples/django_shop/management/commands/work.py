from django.core.management.base import BaseCommand
from django_shop.orders import queues

import wsqueue


class Command(BaseCommand):
    help = "Handle messages until SIGINT or SIGTERM."

    def handle(self, *args, **options):
        wsqueue.run(*queues.services())
