"""Places one order that is rolled back, and one that is not."""

from django.core.management import call_command

from jobs import app

if __name__ == "__main__":
    from store.checkout import place_order

    call_command("migrate", run_syncdb=True, verbosity=0)
    try:
        place_order("a@example.org", is_paid=False)
    except ValueError as error:
        print(error)
    print(app.job(place_order("b@example.org", is_paid=True)).result(timeout=30))
