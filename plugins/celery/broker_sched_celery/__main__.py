from broker_sched_celery.cli import main

main()
