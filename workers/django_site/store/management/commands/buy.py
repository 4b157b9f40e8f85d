from django.core.management.base import BaseCommand

from store.checkout import place_order


class Command(BaseCommand):
    help = "Places one order that is rolled back, and one that is not."

    def handle(self, **options):
        try:
            place_order("a@example.org", is_paid=False)
        except ValueError as error:
            self.stdout.write(str(error))
        self.stdout.write(place_order("b@example.org", is_paid=True).result(timeout=30))
